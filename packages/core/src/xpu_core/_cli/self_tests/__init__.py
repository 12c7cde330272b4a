"""`xpu-core doctor --ops`: the plugins' self-tests, against PyTorch on this machine's device."""
