"""`record`: run a step's launches again and again without its Python."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from xpu_core._backends import KINDS
from xpu_core._model.errors import ArgumentError, CheckError, LaunchError
from xpu_core._model.types import Recording
from xpu_core._plugins.manager import Plugins
from xpu_core._runtime.activation import active, ensure_active
from xpu_core._runtime.plugins import load_plugins

if TYPE_CHECKING:
    from torch import Tensor

    from xpu_core._replay.verification import Checkpoint

Output = TypeVar("Output")
_recording = ContextVar("recording", default=False)


class Replay(Generic[Output]):
    """A recorded step. Each call takes one step, and returns the same tensors with their new values."""

    def __init__(self, step: Callable[[], Output], recording: Recording | None, problem: str | None = None) -> None:
        self._step: Callable[[], Output] | None = step  # it keeps alive the tensors whose addresses were recorded
        self._recording = recording
        #: Why calls run the plain step, or None if they replay it.
        self.problem = problem
        # A graph holds the addresses of kernels too, which would be unloaded when their runtime closes.
        self._kernels = list(runtime._pipelines.values()) if (runtime := active()) else []

    def __call__(self) -> Output:
        if self._step is None:
            raise LaunchError("This replay has been closed. Record the step again")
        return self._step() if self._recording is None or _recording.get() else _replayed(self._recording)

    def close(self) -> None:
        """Give back the memory of the recording."""
        recording, self._recording, self._step, self._kernels = self._recording, None, None, []
        if recording:
            recording.close()

    def __enter__(self) -> Replay[Output]:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def is_recording() -> bool:
    """Whether this thread is inside `record`."""
    return _recording.get()


def record(step: Callable[[], Output], state: Sequence[Tensor] = (), *, verify: bool = True) -> Replay[Output]:
    """Record the launches of `step()`, those of PyTorch's operators included, for the device that it works on.

    A replay uses the same addresses and the same scalars. So give new inputs by writing into the tensors that `step`
    reads. `state` lists those that it changes in place: `step` runs a few times here, after which they and the random
    generators are as they were. If it cannot be recorded, or a replay differs from it, the result warns once and calls
    `step`.

    `verify=False` only records. It is for a kind of step that has passed in this process, with a `state` on its device.
    """
    from xpu_core._replay.verification import Checkpoint

    if is_recording():
        return Replay(step, None, "it is a part of another recording")
    checkpoint = Checkpoint(state)
    token = _recording.set(True)
    try:
        plain = checkpoint.outcome_of(step) if verify else None  # this also builds and loads its kernels
        try:
            return Replay(step, _recording_of(step, checkpoint, plain))
        except CheckError:
            raise
        except LaunchError as error:
            problem = str(error)
    finally:
        _recording.reset(token)
    text = f"{getattr(step, '__name__', 'A step')} runs without replay, as {problem}."
    if runtime := active():
        runtime.note(text)
    warnings.warn(text, RuntimeWarning, stacklevel=2)
    return Replay(step, None, problem)


def _recording_of(step: Callable[[], Any], checkpoint: Checkpoint, plain: Sequence[Tensor] | None) -> Recording:
    """Raises `LaunchError` with the reason. `plain` is the outcome of the plain step, to compare a replay with."""
    from xpu_core._replay.operators import watching_operators
    from xpu_core._replay.verification import agree

    plugins, device_type, computes = _place_of(checkpoint.state if plain is None else plain)
    if plain is not None and device_type != "cpu":  # names the usual obstacles, where a capture gives only a code
        with checkpoint, watching_operators(device_type):
            step()
    with checkpoint:
        recording = plugins.record(step, device_type)
    if plain is not None:
        replayed = checkpoint.outcome_of(functools.partial(_replayed, recording))
        if computes and not agree(replayed, plain, lambda: checkpoint.outcome_of(step)):
            recording.close()
            raise LaunchError("a replay's results differ from its own")
    return recording


def _replayed(recording: Recording) -> Any:
    recording.replay()
    return recording.output


def _place_of(tensors: Sequence[Tensor]) -> tuple[Plugins, str, bool]:
    """The plugins to ask, PyTorch's type of the device that really holds these tensors, and whether that computes."""
    runtime, types = active(), {tensor.device.type for tensor in tensors}
    if torch_type := min(types - {"cpu"} or types, default=None):
        if not runtime and torch_type in KINDS and not KINDS[torch_type].automatic:  # kernels need no runtime there
            return _plugins_without_runtime(), torch_type, True
        runtime = ensure_active(torch_type)
    elif not runtime:
        raise ArgumentError("record cannot tell the step's device. Return a tensor from it, or list one in `state`")
    device = runtime.device
    return runtime._services.plugins, device.torch_type, not (device.simulated or runtime.config.build_only)


@functools.cache
def _plugins_without_runtime() -> Plugins:
    return load_plugins({})[0]
