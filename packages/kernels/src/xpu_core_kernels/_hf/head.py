"""The fused head: computes a language model's loss without storing its logits.

The model's own `forward` runs unchanged, but its `self` is a proxy. The proxy's head returns deferred logits (see
`logits.py`) in place of a tensor.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling

from xpu_core_kernels._hf import memory, peft, sharded_head
from xpu_core_kernels._hf.classes import stock_class
from xpu_core_kernels._hf.evaluation import wants_only_the_loss
from xpu_core_kernels._hf.logits import Deferral, materialize
from xpu_core_kernels._hf.loss import is_usual
from xpu_core_kernels._hf.outputs import finalize_output
from xpu_core_kernels._hf.packing import only_labelled
from xpu_core_kernels._hf.proof.guards import has_own_forward
from xpu_core_kernels._hf.proof.purity import UnprovenError
from xpu_core_kernels._hf.type_checks import asks_for_a_tensor, may_ask_for_a_tensor
from xpu_core_kernels._hf.warn import warn_once
from xpu_core_kernels._hf.wrappers import replaces
from xpu_core_kernels._lib.errors import InputError
from xpu_core_kernels._lib.modules import has_hooks, has_linear_forward
from xpu_core_kernels._ops.linears.lora import with_low_rank

_Forward = Callable[..., Any]
ENCLOSED = "_xpu_core_is_enclosed"
"""The attribute that marks a language model which is a submodule of another Transformers model, as in BLIP."""
_ASKS = "its forward method may ask whether the logits are a tensor"
_PLAIN_WEIGHTS = (nn.Parameter, torch.Tensor, type(None))


def _path_to_head(model: Any) -> tuple[str, ...]:
    """The attribute names that lead from `model` to its output layer. Raises if that layer cannot be fused."""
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
    """Why this output layer cannot be fused right now, or None if it can."""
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


class _Proxy:
    """A proxy for the head, or for a module on the path from the model to the head.

    Calling the head's proxy returns deferred logits. Every other attribute comes from the real module.
    """

    _target: Any = None

    def __init__(self, module: nn.Module, path: tuple[str, ...], deferral: Deferral) -> None:
        object.__setattr__(self, "_target", (module, path, deferral))

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return _Proxy if self._target is None else type(self._target[0])

    def __getattr__(self, name: str) -> Any:
        module, path, deferral = self._target
        value = getattr(module, name)
        return _Proxy(value, path[1:], deferral) if path and name == path[0] else value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._target[0], name, materialize(value, f"its attribute {name}"))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, path, deferral = self._target
        module = peft.layer_in_use(module)
        accelerate_hook = module.__dict__.get("_hf_hook")
        if path:
            is_wrapped = accelerate_hook is not None or has_hooks(module) or has_own_forward(module)
            obstacle = "its head is in a module with a hook" if is_wrapped else None
        else:
            obstacle = _obstacle(module)
        if obstacle:
            deferral.obstacle = obstacle
            memory.make_room_for_logits()
            return module(*args, **kwargs)
        if path:
            return stock_class(type(module)).forward(self, *args, **kwargs)
        if accelerate_hook is not None:  # Accelerate loads an offloaded weight here. The logits keep a reference to it.
            args, kwargs = accelerate_hook.pre_forward(module, *args, **kwargs)
        (x,) = *args, *kwargs.values()
        if (layout := sharded_head.input_layout(module)) is not None:
            bias = None if module.bias is None else module.bias.full_tensor()
            return deferral.linear(sharded_head.whole_input(module, x, layout), module.weight, bias)
        weight, bias, adapters = (
            peft.operands_of(module) if peft.is_adapted(module) else (module.weight, module.bias, [])
        )
        x, ups = with_low_rank(x, adapters) if adapters else (x, None)
        logits = deferral.linear(x, weight, bias, ups)
        return logits if accelerate_hook is None else accelerate_hook.post_forward(module, logits)


def with_fused_head(model: Any, forward: _Forward, low_memory: bool, names_loss_function: bool) -> _Forward:
    """A replacement for `forward` that defers the logits when the call needs only a loss."""
    path = _path_to_head(model)
    return _fused(forward, path, low_memory, names_loss_function, may_ask_for_a_tensor(model, path[0]))


@functools.cache
def _fused(
    original: _Forward, path: tuple[str, ...], low_memory: bool, names_loss_function: bool, may_ask: bool
) -> _Forward:
    position = list(inspect.signature(original).parameters).index("labels") - 1

    @replaces(original)
    def forward(self: Any, *args: Any, skip_logits: bool | None = None, **kwargs: Any) -> Any:
        has_labels = (args[position] if position < len(args) else kwargs.get("labels")) is not None
        if skip_logits and not has_labels:
            raise InputError("skip_logits=True leaves only a loss to return; pass labels with it.")
        defers = skip_logits
        if skip_logits is None:
            defers = has_labels and (self.training or wants_only_the_loss(self))
        if not defers or type(self) is _Proxy:
            return original(self, *args, **kwargs)
        deferral = Deferral(low_memory)
        if names_loss_function and not is_usual(self.loss_function):
            deferral.obstacle = "it has a loss function of its own"
        elif may_ask and is_compiling():
            deferral.obstacle = _ASKS
        if deferral.obstacle:
            output = original(self, *args, **kwargs)
        elif not is_compiling() and (skip_logits or wants_only_the_loss(self)):
            deferral.drops_ignored = True
            with memory.fusing_head(), only_labelled(self, args, kwargs):
                output = original(_Proxy(self, path, deferral), *args, **kwargs)
        else:
            with memory.fusing_head():
                output = original(_Proxy(self, path, deferral), *args, **kwargs)
        # FSDP and an enclosing model both read every field of the output, only to pass it on. For them, reading the
        # field must not compute the logits.
        is_passed_on = getattr(self, "_is_fsdp_managed_module", False) or getattr(self, ENCLOSED, False)
        output = finalize_output(output, drops_logits=bool(skip_logits), makes_on_access=not is_passed_on)
        if deferral.obstacle or not deferral.losses:
            reason = deferral.obstacle or "it reaches its head in another way"
            warn_once(self, f"{type(self).__name__} makes all its logits, because {reason}.")
        deferral.close(may_be_read=not skip_logits)
        return output

    return forward
