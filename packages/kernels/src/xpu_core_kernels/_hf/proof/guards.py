"""Guards: the attributes of a module that a trace relied on, which are checked before each call."""

import functools
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from xpu_core_kernels._lib.modules import has_hooks

MISSING = "a missing attribute"
ANY_MODULE = "any module"
VECTOR = "a vector"
_CONSTANTS = (type(None), bool, int, float, str, torch.dtype)


class Guard(NamedTuple):
    path: tuple[str, ...]
    expected: object


def is_constant(value: object) -> bool:
    return all(isinstance(each, _CONSTANTS) for each in (value if isinstance(value, tuple) else [value]))


def has_own_forward(module: nn.Module) -> bool:
    """Whether something has replaced the instance's `forward`. Accelerate's wrapper only moves tensors."""
    own = module.__dict__.get("_old_forward" if "_hf_hook" in module.__dict__ else "forward")
    return own is not None and getattr(own, "__func__", None) is not type(module).forward


def fingerprint(value: Any) -> object:
    """The properties of an attribute that a trace can depend on, in a form that can be compared."""
    if isinstance(value, Tensor):
        return VECTOR if value.ndim == 1 and value.shape[0] != 1 else "a tensor"
    if isinstance(value, nn.Module):
        return type(value), has_hooks(value) or has_own_forward(value)
    if isinstance(value, MethodType):
        return value.__func__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    return value


def all_hold(guards: tuple[Guard, ...], module: object) -> bool:
    for path, expected in guards:
        value = module
        for name in path:
            value = getattr(value, name, MISSING)
        if not (isinstance(value, nn.Module) if expected is ANY_MODULE else fingerprint(value) == expected):
            return False
    return True
