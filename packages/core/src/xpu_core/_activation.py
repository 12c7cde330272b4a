"""Turning xpu-core on and off. Active runtimes form a stack for the whole process, and the top one is in charge."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from xpu_core._errors import ArgumentError, MissingComponentError

if TYPE_CHECKING:
    from xpu_core._config.model import Config
    from xpu_core._runtime import Runtime

_stack: list[Runtime] = []
_lock = threading.RLock()


def activate(config: Config | None = None, /, *, plugins: Iterable[object] = (), **settings: Any) -> Runtime:
    """Send Triton kernels through xpu-core from now on, or for the length of a `with` block.

    `settings` are fields of `Config`, and win over those set in `config`. `plugins` are objects or modules with hooks,
    which are asked before installed ones. Inside another activation, its arguments are the defaults, and its report
    gets this one's kernels too.
    """
    from xpu_core._runtime import Runtime

    if config is not None:
        settings = config.model_dump(exclude_unset=True) | settings
    with _lock:
        runtime = Runtime(settings, tuple(plugins), active())
        _stack.append(runtime)
        try:
            runtime._attach()
        except BaseException:
            deactivate(runtime)
            raise
        return runtime


def active() -> Runtime | None:
    """The runtime in charge, if there is one."""
    return _stack[-1] if _stack else None


def ensure_active(torch_type: str) -> Runtime:
    """The runtime for tensors of a device type, `cpu` or `xpu`. It is activated if none is."""
    runtime = active()
    if runtime is None:
        if torch_type not in ("cpu", "xpu"):
            raise MissingComponentError(f"xpu-core runs kernels on cpu and xpu tensors, not on {torch_type}")
        with _lock:
            runtime = active() or activate(device="cpu" if torch_type == "cpu" else "gpu")
    if runtime.device.torch_type != torch_type:
        raise ArgumentError(
            f"The tensors are on {torch_type}, but xpu-core is active on {runtime.device.torch_type}. "
            "Move them, or choose the device with activate(device=...)"
        )
    return runtime


def deactivate(runtime: Runtime) -> None:
    """Close a runtime, after all that were activated inside it."""
    with _lock:
        while runtime in _stack:
            try:
                _stack[-1]._detach()
            finally:
                _stack.pop()
