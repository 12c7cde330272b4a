"""xpu-core's Level Zero driver. Core finds it by itself; nothing here needs to be imported."""

__version__ = "0.1.0"

__all__: list[str] = []
