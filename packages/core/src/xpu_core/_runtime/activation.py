"""Turning xpu-core on. Active runtimes form a stack for the whole process, and the top one is in charge."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from xpu_core._model.errors import ArgumentError, MissingComponentError
from xpu_core._runtime.stack import lock, runtimes

if TYPE_CHECKING:
    from xpu_core._config.model import Config
    from xpu_core._runtime.runtime import Runtime


def activate(config: Config | None = None, /, *, plugins: Iterable[object] = (), **settings: Any) -> Runtime:
    """Send Triton kernels through xpu-core from now on, or for the length of a `with` block.

    `settings` are fields of `Config`, and win over those set in `config`. `plugins` are objects or modules with hooks,
    which are asked before installed ones. Inside another activation, its arguments are the defaults, and its report
    gets this one's kernels too.
    """
    from xpu_core._runtime.runtime import Runtime

    if config is not None:
        settings = config.model_dump(exclude_unset=True) | settings
    with lock:
        runtime = Runtime(settings, tuple(plugins), active())
        runtimes.append(runtime)
        try:
            runtime._attach()
        except BaseException:
            runtime.close()
            raise
        return runtime


def active() -> Runtime | None:
    """The runtime in charge, if there is one."""
    return runtimes[-1] if runtimes else None


def ensure_active(torch_type: str) -> Runtime:
    """The runtime for tensors of a device type, `cpu` or `xpu`. It is activated if none is."""
    runtime = active()
    if runtime is None:
        from xpu_core._backends import KINDS

        automatic = sorted(name for name, kind in KINDS.items() if kind.automatic)
        if torch_type not in automatic:
            raise MissingComponentError(
                f"xpu-core runs kernels on {' and '.join(automatic)} tensors, not on {torch_type}"
            )
        with lock:
            runtime = active() or activate(device=KINDS[torch_type].setting)
    if runtime.device.torch_type != torch_type and not (torch_type == "xpu" and runtime.config.emulate_xpu):
        raise ArgumentError(
            f"The tensors are on {torch_type}, but xpu-core is active on {runtime.device.torch_type}. "
            "Move them, or choose the device with activate(device=...)"
        )
    return runtime
