"""Linear layers. The products for a few rows share `weights`, `kernels` and `tiles`."""
