"""The fused head: a model's own `forward` runs on a view of the model, whose head defers the logits."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling

from xpu_core_kernels._hf import peft, sharded_head
from xpu_core_kernels._hf.classes import stock_class
from xpu_core_kernels._hf.logits import Deferral, made
from xpu_core_kernels._hf.loss import is_usual
from xpu_core_kernels._hf.outputs import for_the_caller
from xpu_core_kernels._hf.proof.guards import has_own_forward
from xpu_core_kernels._hf.proof.purity import UnprovenError
from xpu_core_kernels._hf.questions import asks_for_a_tensor, may_ask_for_a_tensor
from xpu_core_kernels._hf.warn import warn_once
from xpu_core_kernels._hf.wrappers import stands_for
from xpu_core_kernels._lib.errors import InputError
from xpu_core_kernels._lib.modules import has_hooks, has_linear_forward
from xpu_core_kernels._ops.linears.lora import with_low_rank

_Forward = Callable[..., Any]
ENCLOSED = "_xpu_core_is_enclosed"
"""Set on a language model that is a part of another model of Transformers."""
_ASKS = "its forward method may ask whether the logits are a tensor"
_PLAIN_WEIGHTS = (nn.Parameter, torch.Tensor, type(None))


def _path_to_head(model: Any) -> tuple[str, ...]:
    head = model.get_output_embeddings()
    head = getattr(model, "lm_head", None) if head is None else head
    name = next((name for name, module in model.named_modules() if module is head and name), None)
    if name is None:
        raise UnprovenError("it names no head")
    path, module = tuple(name.split(".")), model
    for step in path[:-1]:
        module = getattr(module, step)
        if isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict):
            raise UnprovenError(f"its head is in a {type(module).__name__}")
    if obstacle := _obstacle(head):
        raise UnprovenError(obstacle)
    if asks_for_a_tensor(model, path[0]):
        raise UnprovenError(_ASKS)
    return path


def _obstacle(head: Any) -> str | None:
    head = peft.layer_in_use(head)
    if sharded_head.input_layout(head) is not None:
        return None
    if has_hooks(head) or has_own_forward(head):
        return "its head has a hook"
    if peft.is_adapted(head):
        return (obstacle := peft.obstacle_in_head(head)) and f"its head has an adapter, and {obstacle}"
    # Reading a parametrized weight computes it, and may draw random numbers or advance an iteration.
    if not has_linear_forward(head) or type(head._parameters.get("weight")) not in _PLAIN_WEIGHTS:
        return f"its head, a {type(head).__module__}.{type(head).__name__}, is not a plain linear layer"
    return None


class _View:
    """A module on the way to the head, or the head. All else that is asked of it is the module's own."""

    _viewed: Any = None

    def __init__(self, module: nn.Module, path: tuple[str, ...], deferral: Deferral) -> None:
        object.__setattr__(self, "_viewed", (module, path, deferral))

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return _View if self._viewed is None else type(self._viewed[0])

    def __getattr__(self, name: str) -> Any:
        module, path, deferral = self._viewed
        value = getattr(module, name)
        return _View(value, path[1:], deferral) if path and name == path[0] else value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._viewed[0], name, made(value, f"its attribute {name}"))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, path, deferral = self._viewed
        module = peft.layer_in_use(module)
        mover = module.__dict__.get("_hf_hook")
        if path:
            is_wrapped = mover is not None or has_hooks(module) or has_own_forward(module)
            obstacle = "its head is in a module with a hook" if is_wrapped else None
        else:
            obstacle = _obstacle(module)
        if obstacle:
            deferral.obstacle = obstacle
            return module(*args, **kwargs)
        if path:
            return stock_class(type(module)).forward(self, *args, **kwargs)
        if mover is not None:  # Accelerate fetches an offloaded weight, which the logits then hold on to.
            args, kwargs = mover.pre_forward(module, *args, **kwargs)
        (x,) = *args, *kwargs.values()
        if (layout := sharded_head.input_layout(module)) is not None:
            bias = None if module.bias is None else module.bias.full_tensor()
            return deferral.linear(sharded_head.whole_input(module, x, layout), module.weight, bias)
        weight, bias, adapters = (
            peft.operands_of(module) if peft.is_adapted(module) else (module.weight, module.bias, [])
        )
        x, ups = with_low_rank(x, adapters) if adapters else (x, None)
        logits = deferral.linear(x, weight, bias, ups)
        return logits if mover is None else mover.post_forward(module, logits)


def with_fused_head(model: Any, forward: _Forward, low_memory: bool, names_loss_function: bool) -> _Forward:
    path = _path_to_head(model)
    return _fused(forward, path, low_memory, names_loss_function, may_ask_for_a_tensor(model, path[0]))


@functools.cache
def _fused(
    original: _Forward, path: tuple[str, ...], low_memory: bool, names_loss_function: bool, may_ask: bool
) -> _Forward:
    position = list(inspect.signature(original).parameters).index("labels") - 1

    @stands_for(original)
    def forward(self: Any, *args: Any, skip_logits: bool | None = None, **kwargs: Any) -> Any:
        has_labels = (args[position] if position < len(args) else kwargs.get("labels")) is not None
        if skip_logits and not has_labels:
            raise InputError("skip_logits=True leaves only a loss to return; pass labels with it.")
        defers = skip_logits
        if skip_logits is None:
            defers = has_labels and (self.training or _trainer_wants_only_the_loss(self))
        if not defers or type(self) is _View:
            return original(self, *args, **kwargs)
        deferral = Deferral(low_memory)
        if names_loss_function and not is_usual(self.loss_function):
            deferral.obstacle = "it has a loss function of its own"
        elif may_ask and is_compiling():
            deferral.obstacle = _ASKS
        output = original(self if deferral.obstacle else _View(self, path, deferral), *args, **kwargs)
        # FSDP takes each field out of an output to hook it, and an enclosing model to put it in its own.
        is_passed_on = getattr(self, "_is_fsdp_managed_module", False) or getattr(self, ENCLOSED, False)
        output = for_the_caller(output, drops_logits=bool(skip_logits), makes_on_access=not is_passed_on)
        if deferral.obstacle or not deferral.losses:
            reason = deferral.obstacle or "it reaches its head in another way"
            warn_once(self, f"{type(self).__name__} makes all its logits, because {reason}.")
        deferral.close(may_be_read=not skip_logits)
        return output

    return forward


def _trainer_wants_only_the_loss(model: nn.Module) -> bool:
    """Trainer passes `skip_logits` only if Liger is on. Its own `compute_loss` does not look at the logits."""
    trainer = None if is_compiling() or torch.is_grad_enabled() else sys.modules.get("transformers.trainer")
    frame: FrameType | None = sys._getframe() if trainer else None
    while frame is not None and trainer is not None and (caller := frame.f_back) is not None:
        if frame.f_code is trainer.Trainer.compute_loss.__code__:
            trained = frame.f_locals["self"].model
            is_direct = model is (trained.get_base_model() if hasattr(trained, "get_base_model") else trained)
            is_step = caller.f_code is trainer.Trainer.prediction_step.__code__
            return is_direct and is_step and bool(caller.f_locals["prediction_loss_only"])
        frame = caller
    return False
