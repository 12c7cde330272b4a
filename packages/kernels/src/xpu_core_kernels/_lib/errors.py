"""The errors that this package raises."""

from xpu_core import XpuCoreError


class InputError(XpuCoreError, ValueError):
    """An argument has a shape, device or value that the op does not take."""


class InputTypeError(XpuCoreError, TypeError):
    """An argument has a type or dtype that the op does not take."""


class UnsupportedError(XpuCoreError, NotImplementedError):
    """The request is valid PyTorch, but outside what the fused ops do."""
