"""Validates launch arguments and packs them into the bytes that a driver passes to the kernel."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Sequence
from typing import Any

from xpu_core._model.errors import ArgumentError
from xpu_core._model.types import Device, Param, Program

_FLOAT_FORMATS = {2: "<e", 4: "<f", 8: "<d"}


def pack_arguments(program: Program, device: Device, args: Sequence[Any]) -> list[bytes]:
    """One little-endian value for each parameter of `program` that is not hidden.

    A pointer is None, an address, or an object with `data_ptr()` on `device`, or in pinned host memory for a
    GPU. Raises `ArgumentError` for a wrong count or type, and for an integer that does not fit.
    """
    params = [param for param in program.params if not param.hidden]
    if len(args) != len(params):
        names = ", ".join(param.name for param in params)
        raise ArgumentError(f"Kernel {program.name} takes {len(params)} run-time values ({names}), but got {len(args)}")
    packed = []
    for param, value in zip(params, args, strict=True):
        try:
            packed.append(_pack(param, value, device))
        except (TypeError, ValueError, OverflowError) as error:
            raise ArgumentError(f"Argument {param.name} ({param.type}) of kernel {program.name}: {error}") from None
    return packed


def _pack(param: Param, value: Any, device: Device) -> bytes:
    if param.type == "ptr":
        return _integer(_address(value, device), param.size_bytes, 0, 2**64 - 1)
    if param.type[0] in "iu":
        bits = int(param.type[1:])
        low = 0 if param.type[0] == "u" or bits == 1 else -(1 << bits - 1)
        return _integer(value, param.size_bytes, low, low + (1 << bits) - 1)
    if not hasattr(value, "__float__"):
        raise TypeError(f"expected a number, but got {type(value).__name__}")
    if param.type == "bf16" and param.size_bytes == 2:
        return _bfloat16(float(value))
    return _float(float(value), param.size_bytes)


def _address(value: Any, device: Device) -> int:
    if value is None:
        return 0
    if isinstance(value, int):
        return value
    if not hasattr(value, "data_ptr"):
        raise TypeError(f"expected a tensor, an address or None, but got {type(value).__name__}")
    place = getattr(getattr(value, "device", None), "type", device.torch_type)
    if place != device.torch_type and not (place == "cpu" and getattr(value, "is_pinned", bool)()):
        raise ValueError(
            f"the tensor is on {place}, but the kernel runs on {device.torch_type}. "
            f"Move it with .to({device.torch_type!r}), or activate another device"
        )
    return int(value.data_ptr())


def _integer(value: Any, size_bytes: int, low: int, high: int) -> bytes:
    if not hasattr(value, "__index__"):
        raise TypeError(f"expected an integer, but got {type(value).__name__}")
    number = operator.index(value)
    if not low <= number <= high:
        raise ValueError(f"{number} is outside {low} to {high}. Give the parameter a wider type")
    return number.to_bytes(size_bytes, "little", signed=low < 0)


def _float(number: float, size_bytes: int) -> bytes:
    """A number that is too large for the type becomes infinity, as in a C cast."""
    try:
        return struct.pack(_FLOAT_FORMATS[size_bytes], number)
    except OverflowError:
        return struct.pack(_FLOAT_FORMATS[size_bytes], math.copysign(math.inf, number))


def _bfloat16(number: float) -> bytes:
    bits = int.from_bytes(_float(number, 4), "little")
    if not math.isnan(number):
        bits += 0x7FFF + (bits >> 16 & 1)  # to nearest, ties to even
    return (bits >> 16).to_bytes(2, "little")
