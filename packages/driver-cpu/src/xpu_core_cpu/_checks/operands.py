"""The memory behind a launch's pointer arguments."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy
from numpy.typing import NDArray

from xpu_core_cpu._executor.operations.watching import MAX_GAP_LEVELS

Array = NDArray[Any]


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor that was passed, and the bytes that the kernel may touch through it."""

    number: int
    name: str
    tensor: Any
    start: int
    size_bytes: int
    #: Pairs of a pitch and the bytes of it that belong to the tensor, outermost first.
    gaps: tuple[int, ...]

    @property
    def dtype(self) -> numpy.dtype[Any]:
        name = str(self.tensor.dtype).removeprefix("torch.")
        return numpy.dtype(getattr(ml_dtypes, name, name))

    @functools.cached_property
    def memory(self) -> Array:
        """The bytes themselves, not a copy."""
        return numpy.frombuffer(memoryview((ctypes.c_char * self.size_bytes).from_address(self.start)), numpy.uint8)

    def elements(self, data: Array) -> Array:
        return data[: len(data) - len(data) % self.dtype.itemsize].view(self.dtype)

    def offset_of(self, byte: int) -> int:
        """In elements from the tensor's first, as the kernel counts."""
        return int((self.start + byte - self.tensor.data_ptr()) // self.tensor.element_size())

    def describe(self) -> str:
        strides = "" if self.tensor.is_contiguous() else f" and strides {tuple(self.tensor.stride())}"
        return f"shape {tuple(self.tensor.shape)}{strides}"


#: Copies of operands' memory.
Snapshot = Mapping[Operand, Array]


def operand_of(number: int, name: str, value: Any, *, whole_storage: bool) -> Operand | None:
    """None for what is not a tensor, such as a bare address."""
    tensor = value if hasattr(value, "untyped_storage") else getattr(value, "base", None)  # `triton.reinterpret`
    if not hasattr(tensor, "untyped_storage") or tensor is None:
        return None
    if whole_storage:
        storage = tensor.untyped_storage()
        return Operand(number, name, tensor, storage.data_ptr(), storage.nbytes(), ())
    return Operand(number, name, tensor, tensor.data_ptr(), *_layout(tensor.shape, tensor.stride(), tensor.itemsize))


@functools.lru_cache(1024)
def _layout(shape: tuple[int, ...], strides: tuple[int, ...], item_bytes: int) -> tuple[int, tuple[int, ...]]:
    """The bytes from a view's first element to the end of its last, and its gaps. Rows that interleave have none."""
    if 0 in shape:
        return 0, ()
    extent = item_bytes
    gaps: list[int] = []
    for stride, size in sorted(zip(strides, shape, strict=True)):
        pitch = stride * item_bytes
        if size > 1 and pitch:
            if gaps and pitch % gaps[0] == 0 and pitch == extent - gaps[1] + gaps[0]:
                pass  # more rows at the same pitch
            else:
                gaps = [pitch, extent, *gaps] if pitch > extent else []
            extent += (size - 1) * pitch
    return extent, tuple(gaps[: 2 * MAX_GAP_LEVELS])


def restore(snapshot: Snapshot) -> None:
    for operand, data in snapshot.items():
        operand.memory[:] = data


def is_float(dtype: numpy.dtype[Any]) -> bool:
    return dtype.kind not in "biu"


def distance(left: Array, right: Array) -> Array:
    """By element, as float64. It is 0 for equal values and for two NaNs, and infinite for one NaN."""
    if not is_float(left.dtype):
        return numpy.where(left == right, 0.0, numpy.maximum(abs(left.astype(float) - right.astype(float)), 1))
    with numpy.errstate(all="ignore"):
        left, right = left.astype(float), right.astype(float)
        same = (left == right) | (numpy.isnan(left) & numpy.isnan(right))
        return numpy.where(same, 0.0, numpy.nan_to_num(abs(left - right), nan=numpy.inf, posinf=numpy.inf))


def rounding_unit(values: Array) -> Array:
    """At least the step to a neighbouring value, or 0 for integers. Subnormal numbers may be flushed."""
    if not is_float(values.dtype):
        return numpy.zeros(len(values))
    limits = ml_dtypes.finfo(values.dtype)
    with numpy.errstate(all="ignore"):
        size: Array = numpy.nan_to_num(abs(values.astype(float)), posinf=0)
    smallest = max(float(limits.smallest_subnormal), min(float(limits.tiny), float(numpy.finfo("float32").tiny)))
    return size * float(limits.eps) + smallest
