"""Tells a patched model when Transformers' `Trainer` runs it and needs only the loss.

The model can then skip the logits, and the tokens that no label needs. `Trainer` passes `skip_logits` only when Liger
is switched on, and it has no callback around a step's forward pass. So `prediction_step` and `training_step` get
wrappers. They go on the class, because `patch(model)` never sees the trainer. They change nothing for a model that is
not patched.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from xpu_core_kernels._hf.warn import warn_once
from xpu_core_kernels._hf.wrappers import has_users_forward
from xpu_core_kernels._lib.modules import has_hooks
from xpu_core_kernels._lib.origins import home_of

_TRAINER_MODULE = "transformers.trainer"
_WRAPPED = "_xpu_core_watches_evaluation"


class _CurrentStep(threading.local):
    loss_only_model: nn.Module | None = None
    """The model that this thread is running, if its logits will be thrown away."""


_current = _CurrentStep()


def wants_only_the_loss(model: nn.Module) -> bool:
    return not is_compiling() and _current.loss_only_model is model


def watch_evaluation() -> None:
    """Wrap the steps of `Trainer`, if the program has imported `Trainer` and the wrappers are not there yet.

    This is called by `patch`, and again by `model.eval()`, which `Trainer` calls before it evaluates. Importing
    `Trainer` here instead would cost seconds in programs that never train.
    """
    trainer_class = getattr(sys.modules.get(_TRAINER_MODULE), "Trainer", None)
    original: Any = getattr(trainer_class, "prediction_step", None)
    if trainer_class is None or hasattr(original, _WRAPPED):
        return
    signature = inspect.signature(original) if callable(original) else inspect.Signature()
    if "prediction_loss_only" not in signature.parameters or not hasattr(trainer_class, "compute_loss"):
        missing = "this release of Transformers lacks Trainer.prediction_step(prediction_loss_only) or compute_loss"
        warn_once(trainer_class, f"a Trainer's evaluation makes all the logits, because {missing}.")
        return

    def wants_loss_only(*args: Any, **kwargs: Any) -> Any:
        return signature.bind(*args, **kwargs).arguments.get("prediction_loss_only")

    trainer_class.prediction_step = _watched(original, wants_loss_only)
    if hasattr(trainer_class, "training_step") and not hasattr(trainer_class.training_step, _WRAPPED):
        trainer_class.training_step = _watched(trainer_class.training_step, lambda *args, **kwargs: True)


def _watched(original: Any, wants_loss_only: Callable[..., object]) -> Any:
    @functools.wraps(original)
    def step(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        # Transformers' own `compute_loss` does not read the logits of a model that it gives labels. Another may.
        has_own_loss = home_of(getattr(trainer.compute_loss, "__func__", None)) != _TRAINER_MODULE
        model = trainer.model.get_base_model() if hasattr(trainer.model, "get_base_model") else trainer.model
        # The model looks for hooks and wrappers of its own, but cannot see those of PEFT's module around it.
        is_watched = model is not trainer.model and (has_hooks(trainer.model) or has_users_forward(trainer.model))
        loss_only = wants_loss_only(trainer, *args, **kwargs) and not (has_own_loss or is_watched)
        outer, _current.loss_only_model = _current.loss_only_model, model if loss_only else None
        try:
            return original(trainer, *args, **kwargs)
        finally:
            _current.loss_only_model = outer

    setattr(step, _WRAPPED, True)
    return step
