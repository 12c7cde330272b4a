"""Norms. All share `planning`. RMSNorm and LayerNorm also share `kernels` and `launch`."""
