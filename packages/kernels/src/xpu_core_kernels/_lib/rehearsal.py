"""Starts the builds of all of a model's kernels when the first of them is needed, so that they run side by side.

A rehearsal calls ops on small stand-in tensors, and their launches only start builds. It is a guess: a wrong one costs
a build in the background, and the real launch builds what it needs as ever.
"""

import logging
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xpu_core_kernels._lib.capture import is_capturing

_log = logging.getLogger("xpu_core")


class Step(NamedTuple):
    """What the first launch shows of the model's step."""

    device: torch.device
    dtype: torch.dtype
    needs_gradients: bool
    autocast: torch.dtype | None


#: From a model and its step to calls of ops. Each returns the outputs from which a backward pass starts.
Script = Callable[[Any, Step], Iterable[Callable[[], Any]]]

#: The threads that are rehearsing now.
threads: set[int] = set()
_scripts: weakref.WeakKeyDictionary[Any, tuple[Script, set[object]]] = weakref.WeakKeyDictionary()


def expect(model: Any, script: Script | None) -> None:
    """Rehearse the model when a kernel is next built. None withdraws that."""
    _scripts.pop(model, None)
    if script:
        _scripts[model] = script, set()


def rehearse(runtime: Any, tensors: Sequence[object]) -> None:
    """For a launch that needs a new kernel. A model's step has begun if one of its parameters is among `tensors`."""
    x, given = tensors[0], set(map(id, tensors))
    if not _scripts or not isinstance(x, Tensor) or runtime is None or runtime.config.workers < 2:
        return
    model = next((each for each in list(_scripts) if not given.isdisjoint(map(id, each.parameters()))), None)
    if model is None or is_capturing(x):
        return  # another thread may not allocate during a capture
    # An op cannot see whether gradients are on. Its input shows it, unless all that came before is frozen.
    first, *others = (each.requires_grad for each in model.parameters())
    needs_gradients = x.requires_grad or (model.training and not first and any(others))
    autocast = torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else None
    step, (script, done) = Step(x.device, x.dtype, needs_gradients, autocast), _scripts[model]
    if (id(runtime), x.device, needs_gradients) not in done:
        done.update((id(runtime), x.device, covered) for covered in (False, needs_gradients))
        # A new thread has none of the caller's modes and hooks, such as those of activation checkpointing.
        thread = threading.Thread(target=_run, args=(script, model, step), name="xpu-core-rehearsal")
        thread.start()
        thread.join()


def _run(script: Script, model: Any, step: Step) -> None:
    threads.add(threading.get_ident())
    try:
        with (
            torch.set_grad_enabled(step.needs_gradients),
            torch.autograd.set_multithreading_enabled(False),  # so that the backward pass stays on this thread
            torch.autocast(step.device.type, step.autocast, enabled=step.autocast is not None),
        ):
            outputs = [call() for call in script(model, step)]
            for output in reversed(outputs if step.needs_gradients else ()):
                tensors = output if isinstance(output, tuple) else (output,)
                torch.autograd.backward(tensors, [torch.zeros_like(each) for each in tensors])
    except Exception as error:  # the model is not as the script expects, which costs only time
        _log.debug("The rehearsal of %s stopped: %r", type(model).__name__, error)
    finally:
        threads.remove(threading.get_ident())
