"""Intel's compiler backend, made from a `Target` with no device, no host compiler and one set of option names."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Mapping
from typing import Any

from triton.backends import backends
from triton.backends.compiler import GPUTarget

from xpu_core._variants import normalise_mode

SUB_GROUP_OPTIONS = ("threads_per_warp", "warp_size")
_OLD_WORDS = {"128": "small", "256": "large"}


def build_flags(mode: str) -> str:
    """What Intel's Triton puts in `metadata.build_flags` for a register mode."""
    return "-cl-intel-enable-auto-large-GRF-mode" if mode == "auto" else f"-cl-intel-{mode}-GRF-per-thread"


def gpu_target(arch: Mapping[str, Any]) -> Any:
    return GPUTarget("xpu", dict(arch), 32)


def options_for_triton(options: Any) -> Any:
    """Put a parsed options object into the installed Triton's own dialect, for its compiler stages."""
    if not spirv_depends_on_mode():
        object.__setattr__(options, "grf_mode", _OLD_WORDS.get(options.grf_mode, options.grf_mode))
    elif options.grf_mode == "512" and "512-GRF" not in inspect.getsource(sys.modules[type(options).__module__]):
        object.__setattr__(options, "grf_mode", "256")  # the driver gets the mode from us, not from Triton's flags
    return options


@functools.cache
def spirv_depends_on_mode() -> bool:
    """Whether `grf_mode` may reach Triton's passes. That came after the modes became numbers, with a text default."""
    options = backend_class()(gpu_target({"sub_group_sizes": [32]})).parse_options({})
    return isinstance(options.__dataclass_fields__["grf_mode"].default, str)


@functools.cache
def backend_class() -> Any:
    """A subclass of Intel's backend. The original's constructor compiles C++ only to learn the GPU's name."""
    original = backends["intel"].compiler

    class Backend(original):  # type: ignore[misc, valid-type]
        def __new__(cls, target: Any) -> Any:
            return object.__new__(cls)

        def __init__(self, target: Any) -> None:
            self.target = target
            self.binary_ext = "spv"
            self.device_arch = ""  # with a name, parse_target would let ocloc overrule the dictionary
            self.properties = self.parse_target(target.arch)
            self.device_arch = target.arch.get("arch", "unknown")

        def parse_options(self, opts: Mapping[str, Any]) -> Any:
            given = dict(opts)
            mode = given.get("grf_mode")
            given["grf_mode"] = "default" if mode is None or isinstance(mode, tuple) else normalise_mode(mode)
            lanes = next((given[name] for name in SUB_GROUP_OPTIONS if given.get(name)), None)
            if lanes is not None:
                given.update(dict.fromkeys(SUB_GROUP_OPTIONS, lanes))
            options = super().parse_options(given)
            lanes = next(getattr(options, name) for name in SUB_GROUP_OPTIONS if hasattr(options, name))
            # Triton accepts as a launch keyword whatever the options object has.
            vars(options).update(dict.fromkeys(SUB_GROUP_OPTIONS, lanes), generate_native_code=False)
            return options

    return Backend


def call_with_known(function: Any, **arguments: Any) -> Any:
    """Call with those keyword arguments that this Triton's `function` declares."""
    declared = inspect.signature(function).parameters
    return function(**{name: value for name, value in arguments.items() if name in declared})
