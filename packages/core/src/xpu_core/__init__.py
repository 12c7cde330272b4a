"""Triton kernels and `torch.compile` on Intel GPUs. Start with `activate()`.

Names load on first use, so that workers and the command line start quickly.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from xpu_core._activation import activate, active, ensure_active
    from xpu_core._arguments import pack_arguments
    from xpu_core._chips import describe_target
    from xpu_core._config.model import Config, KernelConfig
    from xpu_core._errors import (
        ArgumentError,
        BuildError,
        CacheError,
        ConfigError,
        DeviceAssertError,
        FormatError,
        LaunchError,
        LimitError,
        MissingComponentError,
        PluginError,
        XpuCoreError,
    )
    from xpu_core._hookspecs import hookimpl
    from xpu_core._report.model import KernelReport, Report
    from xpu_core._runtime import Runtime
    from xpu_core._spirv import read_spirv
    from xpu_core._targets import Target
    from xpu_core._triton.binding import bind
    from xpu_core._types import (
        Build,
        Builder,
        Device,
        GrfChoice,
        Kernel,
        Launcher,
        NativeCode,
        Param,
        Program,
        Unavailable,
    )
    from xpu_core._workers.pool import Workers
    from xpu_core._zebin import read_zebin

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "Build",
    "BuildError",
    "Builder",
    "CacheError",
    "Config",
    "ConfigError",
    "Device",
    "DeviceAssertError",
    "FormatError",
    "GrfChoice",
    "Kernel",
    "KernelConfig",
    "KernelReport",
    "LaunchError",
    "Launcher",
    "LimitError",
    "MissingComponentError",
    "NativeCode",
    "Param",
    "PluginError",
    "Program",
    "Report",
    "Runtime",
    "Target",
    "Unavailable",
    "Workers",
    "XpuCoreError",
    "activate",
    "active",
    "bind",
    "describe_target",
    "ensure_active",
    "hookimpl",
    "pack_arguments",
    "read_spirv",
    "read_zebin",
]

# Cheapest first: a name is looked for in this order.
_MODULES = (
    "_errors",
    "_targets",
    "_chips",
    "_types",
    "_hookspecs",
    "_arguments",
    "_spirv",
    "_workers.pool",
    "_activation",
    "_zebin",
    "_config.model",
    "_report.model",
    "_triton.binding",
    "_runtime",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in __all__:
            for module_name in _MODULES:
                names = vars(importlib.import_module(f"{__name__}.{module_name}"))
                if name in names:
                    globals()[name] = names[name]
                    return names[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
