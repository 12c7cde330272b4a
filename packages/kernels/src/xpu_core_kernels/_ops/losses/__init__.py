"""Losses. The cross entropies share `kernels` and `launch`, and the fused heads share `head` and `chunks`."""
