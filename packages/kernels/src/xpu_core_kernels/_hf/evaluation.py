"""Tells a patched model when Transformers' `Trainer` evaluates it and needs only the loss.

The model can then skip the logits, as it does in training. `Trainer` passes `skip_logits` only when Liger is switched
on, and it has no callback around an evaluation step. So `Trainer.prediction_step` gets a wrapper. The wrapper goes on
the class, because `patch(model)` never sees the trainer. It changes nothing for a model that is not patched.
"""

import functools
import inspect
import sys
import threading
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from xpu_core_kernels._hf.warn import warn_once
from xpu_core_kernels._lib.origins import home_of

_TRAINER_MODULE = "transformers.trainer"
_WRAPPED = "_xpu_core_watches_evaluation"


class _CurrentStep(threading.local):
    loss_only_model: nn.Module | None = None
    """The model that this thread is evaluating, if its logits will be thrown away."""


_current = _CurrentStep()


def wants_only_the_loss(model: nn.Module) -> bool:
    return not is_compiling() and _current.loss_only_model is model


def watch_evaluation() -> None:
    """Wrap `Trainer.prediction_step`, if the program has imported `Trainer` and the wrapper is not there yet.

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

    @functools.wraps(original)
    def prediction_step(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        loss_only = signature.bind(trainer, *args, **kwargs).arguments.get("prediction_loss_only")
        # Transformers' own `compute_loss` does not read the logits of a model that it gives labels. Another may.
        has_own_loss = home_of(getattr(trainer.compute_loss, "__func__", None)) != _TRAINER_MODULE
        model = trainer.model.get_base_model() if hasattr(trainer.model, "get_base_model") else trainer.model
        outer, _current.loss_only_model = _current.loss_only_model, model if loss_only and not has_own_loss else None
        try:
            return original(trainer, *args, **kwargs)
        finally:
            _current.loss_only_model = outer

    setattr(prediction_step, _WRAPPED, True)
    trainer_class.prediction_step = prediction_step
