"""Tells xpu-core that the kernels are installed.

It implements no hook, and stands outside `xpu_core_kernels` so that listing plugins does not import PyTorch.
"""
