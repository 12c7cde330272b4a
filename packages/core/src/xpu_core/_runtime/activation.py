"""Turning xpu-core on."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from _xpu_core_startup import join_run
from xpu_core._model import activations
from xpu_core._model.errors import ArgumentError, MissingComponentError

if TYPE_CHECKING:
    from xpu_core._config.model import Config
    from xpu_core._runtime.runtime import Runtime


def activate(config: Config | None = None, /, *, plugins: Iterable[object] = (), **settings: Any) -> Runtime:
    """Send Triton kernels through xpu-core from now on, or for the length of a `with` block.

    `settings` are fields of `Config`, and win over those set in `config`. `plugins` are objects or modules with hooks,
    which are asked before installed ones. Inside another activation, its arguments are the defaults, and its report
    gets this one's kernels too.
    """
    join_run()  # needed under `python -S` or `env -i`, where start-up could not do it
    if config is not None:
        settings = config.model_dump(exclude_unset=True) | settings
    return _activate(settings, tuple(plugins), implicit=False)


def _activate(settings: dict[str, Any], plugins: tuple[object, ...], *, implicit: bool) -> Runtime:
    from xpu_core._runtime.runtime import Runtime

    with activations.lock():
        outer = activations.enclosing()
        runtime = Runtime(settings, plugins, outer.runtime if outer else None)
        runtime.implicit = implicit
        activations.stack.append(activation := activations.Activation(runtime))
        try:
            runtime._attach()
        except BaseException:
            runtime.close()
            raise
        activation.is_ready = True
        return runtime


def active() -> Runtime | None:
    """The runtime that the calling thread uses, if there is one."""
    activation = activations.current() if activations.stack else None
    return activation.runtime if activation else None


def ensure_active(torch_type: str) -> Runtime:
    """The runtime for tensors of a device type, `cpu` or `xpu`. Activates one if none is active.

    A runtime that this function activated switches device type to follow the tensors. One that the user activated for
    another type raises `ArgumentError`.
    """
    runtime = active()
    if runtime is not None and _serves(runtime, torch_type):
        return runtime
    from xpu_core._backends import KINDS

    automatic = sorted(name for name, kind in KINDS.items() if kind.automatic)
    with activations.lock():
        runtime = active()
        if runtime is None:
            if torch_type not in automatic:
                raise MissingComponentError(
                    f"xpu-core runs kernels on {' and '.join(automatic)} tensors, not on {torch_type}"
                )
            runtime = _activate({"device": KINDS[torch_type].setting}, (), implicit=True)
        if _serves(runtime, torch_type):
            return runtime
        remedy = "Move them, or choose the device with activate(device=...)"
        if runtime.implicit and torch_type in automatic:
            if runtime._outer is not None:  # we switched away from the outer one, so switch back
                runtime.close()
                return ensure_active(torch_type)
            try:
                return _activate({"device": KINDS[torch_type].setting}, (), implicit=True)
            except MissingComponentError as error:
                remedy = str(error)
    raise ArgumentError(
        f"The tensors are on {torch_type}, but xpu-core is active on {runtime.device.torch_type}. {remedy}"
    )


def _serves(runtime: Runtime, torch_type: str) -> bool:
    return torch_type in (runtime.device.torch_type, runtime.device.emulates)
