"""The CPU device of xpu-core. It has no public names: core finds it through the entry point `cpu`."""

__all__: list[str] = []
