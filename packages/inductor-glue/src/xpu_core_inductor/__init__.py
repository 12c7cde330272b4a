"""`torch.compile(model, backend="xpu_core")`. PyTorch and xpu-core find this package by its entry points."""

__all__: list[str] = []
