"""TRL's trainers keep their own code. Each reaches the head through one autograd function, which ours stand in for."""

import sys
import traceback
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from xpu_core_kernels._hf.classes import wrappers_of
from xpu_core_kernels._hf.proof.purity import UnprovenError
from xpu_core_kernels._hf.substitution import with_global
from xpu_core_kernels._hf.trl.functions import Divergence, Logprobs

_STOCK = "_ChunkedLogProbFunction"
_OURS = {False: "_xpu_core_logprobs", True: "_xpu_core_low_memory_logprobs"}
_DISTILLS = "_xpu_core_distills"


def is_trainer(value: object) -> bool:
    module = sys.modules.get("transformers.trainer")
    return module is not None and isinstance(value, module.Trainer)


def is_trls(trainer: object) -> bool:
    return any(base.__module__.startswith("trl.") for base in type(trainer).__mro__)


def is_calling() -> bool:
    """Whether TRL's code is computing a loss further up the stack."""
    if is_compiling() or "trl" not in sys.modules:
        return False
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(
        "loss" in each.f_code.co_name and each.f_globals.get("__name__", "").startswith("trl.") for each in frames
    )


def models_of(trainer: Any) -> nn.Module:
    """A module that holds the trainer's models, under the names that the trainer has for them."""
    models = nn.Module()
    for name in ("model", "ref_model", "teacher_model"):
        if isinstance(model := getattr(trainer, name, None), nn.Module):
            models.add_module(name, model)
    if teachers := getattr(trainer, "teacher_models", None):
        models.add_module("teacher_models", nn.ModuleList(teachers.values()))
    return models


def added_forward(model: nn.Module) -> FunctionType | None:
    """The function that TRL has made for this one model, to give log-probabilities in the place of logits."""
    for function in wrappers_of(model):
        if isinstance(function, FunctionType) and function.__globals__.get("__name__", "").startswith("trl."):
            return function
    return None


def use_logprobs(forward: FunctionType, low_memory: bool) -> None:
    """Wrappers hold `forward` itself, and its globals are all models', so it learns a new name for what it calls."""
    if _STOCK not in forward.__code__.co_names:
        raise UnprovenError("this release of TRL reaches the head in a way that xpu-core does not know")
    forward.__globals__[_OURS[low_memory]] = Logprobs(forward.__globals__[_STOCK], low_memory)
    _rename(forward, [_STOCK], _OURS[low_memory])


def restore_model(model: nn.Module) -> None:
    if forward := added_forward(model):
        _rename(forward, list(_OURS.values()), _STOCK)


def _rename(function: FunctionType, old: list[str], new: str) -> None:
    names = tuple(new if name in old else name for name in function.__code__.co_names)
    function.__code__ = function.__code__.replace(co_names=names)


def distills(trainer: object) -> bool:
    return hasattr(trainer, "teacher_models")


def use_divergence(trainer: Any, low_memory: bool) -> None:
    method = getattr(type(trainer), "_compute_loss", None)
    scope, name = getattr(method, "__globals__", {}), "ChunkedDivergenceFunction"
    stand_in = name in scope and Divergence(scope[name], low_memory)
    loss = stand_in and with_global(scope.get("_chunked_divergence_loss"), name, stand_in)
    ours = loss and with_global(method, "_chunked_divergence_loss", loss)
    if not ours or "_compute_loss" in vars(trainer):
        raise UnprovenError("it computes its divergence in a way that xpu-core does not know")
    vars(ours)[_DISTILLS] = True
    trainer._compute_loss = MethodType(ours, trainer)


def restore_trainer(trainer: Any) -> None:
    if hasattr(vars(trainer).get("_compute_loss"), _DISTILLS):
        del trainer._compute_loss
