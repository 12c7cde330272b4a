"""Finds out whether a model's code may call `isinstance(logits, Tensor)` or `torch.is_tensor(logits)`.

Under `torch.compile`, deferred logits are not a tensor, so such code would take the wrong branch.
"""

import dis
import functools
import inspect
import sys
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from xpu_core_kernels._hf.proof.bindings import instructions
from xpu_core_kernels._hf.wrappers import stock_function
from xpu_core_kernels._lib.origins import home_of

_TYPE_CHECKS = {"Tensor", "is_tensor"}
_TRUSTED = {"torch", "transformers", "peft", "xpu_core_kernels", *sys.stdlib_module_names}


def asks_for_a_tensor(model: Any, head: str) -> bool:
    """Whether the model's `forward` itself has such a check after it calls the head."""
    return not _TYPE_CHECKS.isdisjoint(_names_from(head, inspect.unwrap(type(model).forward)))


def may_ask_for_a_tensor(model: Any, head: str) -> bool:
    """Whether `forward`, or any code outside the trusted libraries that it may call, has such a check."""
    forward = inspect.unwrap(type(model).forward)
    pending, seen = [(forward, model, _names_from(head, forward))], {forward}
    for function, owner, names in pending:
        if not _TYPE_CHECKS.isdisjoint(names):
            return True
        for value in _values_of(names, function, owner):
            if value is torch.Tensor or value is torch.is_tensor:
                return True
            if (callee := _code_of(value)) is not None and callee not in seen:
                seen.add(callee)
                pending.append((callee, value if isinstance(value, nn.Module) else owner, _names_in(callee)))
    return False


def _names_from(head: str, forward: Any) -> list[str]:
    """The names that `forward` uses, from the first statement that mentions the head to its end."""
    steps = list(instructions(forward.__code__))
    start = next((index for index, step in enumerate(steps) if step.opcode in dis.hasname and step.argval == head), 0)
    while start and not steps[start - 1].opname.startswith(("STORE_", "POP_")):
        start -= 1
    return [step.argval for step in steps[start:] if step.opcode in dis.hasname]


def _names_in(function: FunctionType) -> list[str]:
    return [step.argval for step in instructions(function.__code__) if step.opcode in dis.hasname]


def _values_of(names: list[str], function: FunctionType, owner: nn.Module) -> list[Any]:
    """Every object that the names may refer to, found without running a property or a lazy import."""
    values = [*map(function.__globals__.get, names), *inspect.getclosurevars(function).nonlocals.values()]
    holders = [owner, *(each for each in values if isinstance(each, ModuleType))]
    attributes = [inspect.getattr_static(holder, name, None) for holder in holders for name in names]
    return [*values, *attributes, *map(owner._modules.get, names)]


def _code_of(value: Any) -> FunctionType | None:
    """The function that a call of `value` runs, unless it is a library's."""
    if isinstance(value, nn.Module):
        value = stock_function(type(value).forward)
    elif isinstance(value, functools.partial):
        value = value.func
    elif inspect.ismethod(value) or isinstance(value, staticmethod | classmethod):
        value = value.__func__
    value = inspect.unwrap(value) if isinstance(value, FunctionType) else None
    return value if isinstance(value, FunctionType) and home_of(value).partition(".")[0] not in _TRUSTED else None
