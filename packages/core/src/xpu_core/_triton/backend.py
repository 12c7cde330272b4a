"""A subclass of Intel's Triton backend that is configured from a `Target`, so it needs no GPU and no C++ compiler."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from triton.backends import backends
from triton.backends.compiler import GPUTarget
from triton.compiler import compiler

from xpu_core._build.keys import code_of, key_of
from xpu_core._model.chips import describe_target
from xpu_core._model.modes import normalise_mode
from xpu_core._triton import passes
from xpu_core._triton.capabilities import describe_arch
from xpu_core._triton.compatibility import understood

SUB_GROUP_OPTIONS = ("threads_per_warp", "warp_size")
_MODE_NAMES_BEFORE_3_6 = {"128": "small", "256": "large"}
_GRF_FLAG = re.compile(r"\S*-GRF-\S*")

stock_compile = compiler.compile
_left_to_intel = contextvars.ContextVar("left_to_intel", default=False)


def build_flags(mode: str, others: str = "") -> str:
    """What Intel's Triton puts in `metadata.build_flags` for a register mode."""
    flag = {"default": "", "auto": "-cl-intel-enable-auto-large-GRF-mode"}.get(mode, f"-cl-intel-{mode}-GRF-per-thread")
    return f"{others} {flag}".strip()


def flags_without_mode(flags: str) -> str:
    return " ".join(_GRF_FLAG.sub("", flags).split())


def with_both_sub_group_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Copy the sub-group size to both of its option names, `threads_per_warp` and `warp_size`."""
    lanes = next((options[name] for name in SUB_GROUP_OPTIONS if options.get(name)), None)
    return {**options, **dict.fromkeys(SUB_GROUP_OPTIONS if lanes else (), lanes)}


def gpu_target(arch: Mapping[str, Any]) -> Any:
    return GPUTarget("xpu", dict(arch), 32)


def mode_for_triton(mode: str) -> str:
    """A register mode as the installed Triton spells it."""
    if not spirv_depends_on_mode():
        return _MODE_NAMES_BEFORE_3_6.get(mode, mode)
    # harmless: we pass the real mode to the native compiler ourselves.
    return "256" if mode == "512" and not _knows_512() else mode


@functools.cache
def spirv_depends_on_mode() -> bool:
    """Whether `grf_mode` may affect Triton's passes. It cannot before 3.6, where the option defaults to a tuple."""
    with understood((Exception,)):
        return isinstance(_default_options().__dataclass_fields__["grf_mode"].default, str)


@functools.cache
def _knows_512() -> bool:
    return "512-GRF" in inspect.getsource(sys.modules[type(_default_options()).__module__])


def _default_options() -> Any:
    return backend_class()(gpu_target(describe_arch(describe_target("pvc")))).parse_options({})


@contextlib.contextmanager
def intels_own_backend() -> Iterator[None]:
    """Within the block, this thread gets Intel's original backend from Triton instead of our subclass."""
    token = _left_to_intel.set(True)
    try:
        yield
    finally:
        _left_to_intel.reset(token)


@functools.cache
def backend_class() -> Any:
    """A subclass of Intel's backend. The original's constructor compiles C++ only to learn the GPU's name."""
    original = backends["intel"].compiler

    class Forwarding(type(original)):  # type: ignore[misc]
        def __setattr__(cls, name: str, value: object) -> None:
            """Proton sets its passes on the registered class. Store them on Intel's, so that they outlast a runtime."""
            setattr(original, name, value) if name == "instrumentation" else super().__setattr__(name, value)

    class Backend(original, metaclass=Forwarding):  # type: ignore[misc, valid-type]
        def __new__(cls, target: Any) -> Any:
            return original(target) if _left_to_intel.get() else object.__new__(_for_chip(target.arch.get("arch", "")))

        def __init__(self, target: Any) -> None:
            self.target = target
            self.binary_ext = "spv"
            self.device_arch = ""  # if it were set, parse_target would ask ocloc and override our dictionary
            with understood():
                self.properties = self.parse_target(target.arch)
            self.device_arch = target.arch.get("arch", "unknown")

        def hash(self) -> str:
            return key_of(code_of(__package__), repr(self.target.arch))

        def parse_options(self, opts: Mapping[str, Any]) -> Any:
            given = with_both_sub_group_options(opts)
            mode = given.get("grf_mode")
            given["grf_mode"] = "default" if mode is None or isinstance(mode, tuple) else normalise_mode(mode)
            options = super().parse_options(given)
            lanes = getattr(options, SUB_GROUP_OPTIONS[0], None) or getattr(options, SUB_GROUP_OPTIONS[1])
            # Triton accepts a launch keyword if the options object has it, so give it both names.
            vars(options).update(dict.fromkeys(SUB_GROUP_OPTIONS, lanes), generate_native_code=False)
            return options

        def add_stages(self, stages: dict[str, Any], options: Any, language: Any = None) -> None:
            vars(options)["grf_mode"] = mode_for_triton(options.grf_mode)
            call_with_known(super().add_stages, stages=stages, options=options, language=language)
            passes.extend(stages, self, options, is_early=not spirv_depends_on_mode())

    return Backend


@functools.cache
def _for_chip(name: str) -> Any:
    """Our backend, combined with the chip-specific subclass that newer Tritons have for some chips."""
    try:
        own = importlib.import_module(f"triton.backends.intel.arch.{name}").XPUBackendImpl
    except ImportError:
        return backend_class()
    return type(backend_class())("Backend", (backend_class(), own), {})


def call_with_known(function: Any, **arguments: Any) -> Any:
    """Call `function` with only the keyword arguments that it declares in this Triton."""
    declared = inspect.signature(function).parameters
    return function(**{name: value for name, value in arguments.items() if name in declared})
