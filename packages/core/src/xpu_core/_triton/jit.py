"""What a `JITFunction` keeps and consults on each call, wherever this Triton has put it."""

from __future__ import annotations

import collections
import os
from collections.abc import Hashable
from typing import Any

import triton
from triton.compiler.compiler import CompiledKernel

#: The attributes in which a function keeps what it compiled under the active driver.
DRIVER_STATE = ("device_caches",)
_knobs = getattr(triton, "knobs", None)


def forget_driver(function: Any) -> None:
    function.device_caches = collections.defaultdict(function.create_binder)


def compiled_kernels(function: Any, device: int) -> dict[str, Any]:
    """The function's own cache. Its owner may clear or replace it at any time."""
    return function.device_caches[device][0]  # type: ignore[no-any-return]


def has_launch_hooks() -> object:
    """Something true if a hook wants to see every launch."""
    if _knobs is None:
        return CompiledKernel.launch_enter_hook or CompiledKernel.launch_exit_hook
    runtime = _knobs.runtime
    enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook
    # An unused hook is None, or later a chain with no calls.
    return getattr(enter, "calls", enter) or getattr(leave, "calls", leave)


def launch_settings() -> Hashable | None:
    """The process-wide settings that pick a specialisation, or None while a hook wants to see every launch."""
    if has_launch_hooks():
        return None
    if _knobs is None:
        return os.environ.get("TRITON_DEBUG", "")
    runtime = _knobs.runtime
    if getattr(runtime, "add_stages_inspection_hook", None):
        return None
    return runtime.debug, getattr(_knobs.compilation, "instrumentation_mode", "")


def has_plain_specialisation(backend: type) -> bool:
    """Whether the backend leaves it to Triton what a kernel assumes of integers and pointers."""
    own = {name for base in backend.__mro__ if base.__name__ != "BaseBackend" for name in vars(base)}
    return not own & {f"get_{kind}_specialization" for kind in ("arg", "int", "tensor")}
