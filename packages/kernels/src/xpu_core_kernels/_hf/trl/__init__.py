"""Support for TRL's trainers.

They keep their own code. Each applies the head through one autograd function, which we replace with ours.
"""

import sys
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from xpu_core_kernels._hf.labels import track_labels, with_label_tracking
from xpu_core_kernels._hf.packing import only_labelled
from xpu_core_kernels._hf.proof.purity import UnprovenError
from xpu_core_kernels._hf.substitution import with_globals
from xpu_core_kernels._hf.trl.functions import Divergence, Logprobs
from xpu_core_kernels._hf.wrappers import replaces, rewrap, stock_function, wrappers_of
from xpu_core_kernels._lib.origins import home_of

_LOGPROBS, _DIVERGENCE, _LOSS = "_ChunkedLogProbFunction", "ChunkedDivergenceFunction", "_chunked_divergence_loss"
_HAS_KERNEL = "_use_triton"


def is_trainer(value: object) -> bool:
    module = sys.modules.get("transformers.trainer")
    return module is not None and isinstance(value, module.Trainer)


def is_trls(trainer: object) -> bool:
    return any(base.__module__.startswith("trl.") for base in type(trainer).__mro__)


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
    wrappers = map(stock_function, wrappers_of(model))
    # A redirection stands in for `forward` during one call, to reach the model through its DDP or FSDP wrapper.
    functions = (each for each in wrappers if "_ForwardRedirection" not in getattr(each, "__qualname__", ""))
    return next((function for function in functions if home_of(function).startswith("trl.")), None)


def use_logprobs(model: nn.Module, low_memory: bool) -> None:
    """Make the `forward` that TRL has added to `model` call `linear_logprobs`."""
    added: Any = added_forward(model)
    stock = added.__globals__.get(_LOGPROBS)
    # TRL leaves ignored tokens out of the head only on the devices where its own kernel runs. Ours runs on all.
    always = {_HAS_KERNEL: _always} if _HAS_KERNEL in added.__code__.co_names else {}
    copy = stock and with_globals(added, {_LOGPROBS: Logprobs(stock, low_memory), **always})
    if not copy:
        raise UnprovenError("this release of TRL reaches the head in a way that xpu-core does not know")
    track_labels(model)
    ours = with_label_tracking.__wrapped__(_packing(copy))  # It holds this model, so it must stay out of the cache.
    rewrap(model, lambda function: ours if stock_function(function) is added else function)


def _always(device: object) -> bool:
    return True


def _packing(original: Any) -> Any:
    @replaces(original)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not kwargs.get("fused_lm_head"):
            return original(self, *args, **kwargs)
        with only_labelled(self, args, kwargs):
            return original(self, *args, **kwargs)

    return forward


def distills(trainer: object) -> bool:
    return hasattr(trainer, "teacher_models")


def use_divergence(trainer: Any, low_memory: bool) -> None:
    """Make a distillation trainer's `_compute_loss` call our divergence."""
    method = getattr(type(trainer), "_compute_loss", None)
    scope = getattr(method, "__globals__", {})
    stand_in = _DIVERGENCE in scope and Divergence(scope[_DIVERGENCE], low_memory)
    loss = stand_in and with_globals(scope.get(_LOSS), {_DIVERGENCE: stand_in})
    ours = loss and with_globals(method, {_LOSS: loss})
    if not ours or "_compute_loss" in vars(trainer):
        raise UnprovenError("it computes its divergence in a way that xpu-core does not know")
    trainer._compute_loss = MethodType(ours, trainer)


def restore_trainer(trainer: Any) -> None:
    function = getattr(vars(trainer).get("_compute_loss"), "__func__", None)
    if stock_function(function) is not function:
        del trainer._compute_loss
