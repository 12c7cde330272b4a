"""Argument checks shared by the ops. They read metadata only, so they never wait for the device."""

import math

import torch
from torch import Tensor

from xpu_core_kernels._lib.errors import InputError, InputTypeError

FLOATS = (torch.bfloat16, torch.float32, torch.float16)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_DENSE = torch.strided


def check_tensor(op: str, name: str, value: object, first: Tensor | None = None) -> None:
    """Require a dense tensor, on the device of `first` if that is given."""
    if not isinstance(value, Tensor):
        raise InputTypeError(f"{op}: {name} is a {type(value).__name__}; pass a torch.Tensor.")
    if value.layout is not _DENSE or value.is_nested:
        raise InputTypeError(f"{op}: {name} is a sparse or nested tensor; pass a dense one.")
    if first is not None and value.device != first.device:
        raise InputError(
            f"{op}: {name} is on {value.device} but the first argument is on {first.device}; "
            "move them to one device with .to()."
        )


def check_float(op: str, name: str, value: Tensor, first: Tensor | None = None) -> None:
    """Require a dense tensor of a dtype that the kernels are built for."""
    if (
        isinstance(value, Tensor)
        and value.dtype in FLOATS
        and value.layout is _DENSE
        and not value.is_nested
        and (first is None or value.device == first.device)
    ):
        return
    check_tensor(op, name, value, first)
    raise InputTypeError(f"{op}: {name} is {value.dtype}; convert it to float32, bfloat16 or float16.")


def check_vector(op: str, name: str, value: Tensor | None, length: int, first: Tensor) -> None:
    """Require None, or a float vector with `length` entries."""
    if value is not None:
        check_float(op, name, value, first)
        if value.shape != (length,):
            raise InputError(f"{op}: {name} has shape {tuple(value.shape)}; pass one of shape ({length},).")


def last_size(op: str, name: str, value: Tensor) -> int:
    """The size of the last dimension, which has to exist."""
    shape = value.shape
    if not shape:
        raise InputError(f"{op}: {name} has no dimensions; pass a tensor with at least one.")
    return shape[-1]


def number(op: str, name: str, value: float) -> float:
    """`value` as a float. A tensor is refused, because reading it would wait for the device."""
    if type(value) is float:
        return value
    if isinstance(value, (Tensor, str)) or not hasattr(value, "__float__"):
        raise InputTypeError(f"{op}: {name} is a {type(value).__name__}; pass a Python number.")
    return float(value)


def positive(op: str, name: str, value: float) -> float:
    """`value` as a float, which must be positive and finite."""
    value = number(op, name, value)
    if not 0.0 < value < math.inf:
        raise InputError(f"{op}: {name} is {value}; pass a positive finite value.")
    return value


def common_shape(op: str, names: str, *shapes: tuple[int, ...]) -> tuple[int, ...]:
    """The shape that `shapes` broadcast to."""
    result = [1] * max([len(shape) for shape in shapes])
    for shape in shapes:
        for axis in range(-len(shape), 0):
            if result[axis] == 1:
                result[axis] = shape[axis]
            elif shape[axis] != 1 and shape[axis] != result[axis]:
                raise InputError(
                    f"{op}: {names} have shapes {[tuple(each) for each in shapes]}; pass shapes that broadcast."
                )
    return tuple(result)


def promoted(a: Tensor, b: Tensor) -> torch.dtype:
    """The dtype of `a + b` for two float tensors. `torch.result_type` would break a compiled graph."""
    if a.dtype == b.dtype:
        return a.dtype
    if (a.dim() == 0) != (b.dim() == 0):
        return a.dtype if a.dim() else b.dtype
    return torch.float32
