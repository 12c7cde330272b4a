"""xpu-core's Level Zero driver. Core finds it by itself; import it only to record launches or allocate raw memory."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from xpu_core_l0._buffer import Buffer
    from xpu_core_l0._command_list import CommandList

__version__ = "0.1.0"

__all__ = ["Buffer", "CommandList"]

# Loaded on first use, so that build workers start quickly.
_MODULES = {"Buffer": "_buffer", "CommandList": "_command_list"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
