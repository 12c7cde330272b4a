"""The fused head: a model's own `forward` runs on a view of the model, whose head defers the logits."""

import dis
import functools
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling

from xpu_core_kernels._hf import peft, sharded_head, trl
from xpu_core_kernels._hf.classes import stock_class
from xpu_core_kernels._hf.logits import Deferral, Logits, made
from xpu_core_kernels._hf.loss import has_usual_loss
from xpu_core_kernels._hf.proof.guards import has_own_forward
from xpu_core_kernels._hf.proof.purity import UnprovenError
from xpu_core_kernels._hf.warn import warn_once
from xpu_core_kernels._lib.errors import InputError
from xpu_core_kernels._lib.modules import has_hooks
from xpu_core_kernels._ops.linears.lora import as_one_linear

_Forward = Callable[..., Any]


def path_to_head(model: Any) -> tuple[str, ...]:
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
    if _asks_for_a_tensor(type(model).forward, path[0]):
        raise UnprovenError("its forward method may ask whether the logits are a tensor")
    return path


def _asks_for_a_tensor(forward: _Forward, head: str) -> bool:
    """Deferred logits can act as a tensor in all but `isinstance`, which would send the model down another branch."""
    steps = dis.get_instructions(inspect.unwrap(forward))
    names = [step.argval for step in steps if step.opcode in dis.hasname]
    return not {"Tensor", "is_tensor"}.isdisjoint(names[names.index(head) if head in names else 0 :])


def _obstacle(head: Any) -> str | None:
    head = peft.layer_in_use(head)
    if sharded_head.input_layout(head) is not None:
        return None
    if has_hooks(head) or has_own_forward(head):
        return "its head has a hook"
    if peft.is_adapted(head):
        return (obstacle := peft.obstacle_in(head)) and f"its head has an adapter, and {obstacle}"
    if type(head).forward is not nn.Linear.forward or type(head.weight) not in (nn.Parameter, torch.Tensor):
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
        logits = deferral.linear(*(as_one_linear(x, weight, adapters) if adapters else (x, weight)), bias)
        return logits if mover is None else mover.post_forward(module, logits)


@functools.cache
def with_fused_head(original: _Forward, path: tuple[str, ...], low_memory: bool) -> _Forward:
    position = list(inspect.signature(original).parameters).index("labels") - 1

    # Trainer and generate read the signature.
    @functools.wraps(original)
    def forward(self: Any, *args: Any, skip_logits: bool | None = None, **kwargs: Any) -> Any:
        has_labels = (args[position] if position < len(args) else kwargs.get("labels")) is not None
        if skip_logits and not has_labels:
            raise InputError("skip_logits=True leaves only a loss to return; pass labels with it.")
        if skip_logits is None:
            skip_logits = has_labels and (self.training or _trainer_wants_only_the_loss(self))
            if skip_logits and trl.is_calling():
                warn_once(self, f"{type(self).__name__} makes all its logits, because this TRL may read them.")
                skip_logits = False
        if not skip_logits or type(self) is _View:
            return original(self, *args, **kwargs)
        deferral = Deferral(low_memory)
        deferral.obstacle = None if has_usual_loss(self) else "it has a loss function of its own"
        output = original(self if deferral.obstacle else _View(self, path, deferral), *args, **kwargs)
        output = _resolved(output, deferral.has_loss)
        if deferral.obstacle or not deferral.has_loss:
            reason = deferral.obstacle or "it reaches its head in another way"
            warn_once(self, f"{type(self).__name__} makes all its logits, because {reason}.")
        deferral.close()
        return output

    return forward


def _resolved(output: Any, has_loss: bool) -> Any:
    """None takes the place of logits that only a fused loss has used."""
    if isinstance(output, Logits):
        return None if has_loss and output.value is None else made(output, "its result")
    if isinstance(output, dict):
        return type(output)(**{key: _resolved(value, has_loss) for key, value in output.items()})
    if type(output) in (tuple, list):
        return type(output)([_resolved(each, has_loss) for each in output])
    return output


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
