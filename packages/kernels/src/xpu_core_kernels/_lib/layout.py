"""How tensors of any shape and strides reach kernels that work on rows."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from xpu_core_kernels._lib.recording import this_thread

_VECTOR = 8
"""Elements in the widest access: 16 bytes of a 16-bit type."""
_NARROWEST_CUT = 64
"""Narrower rows are not cut into a bulk and ends, since the ends would be too large a part of them."""


def row_width(x: Tensor) -> int:
    shape = x.shape
    return shape[-1] if shape else 1


def as_matrix(x: Tensor) -> Tensor:
    """`x` with its leading dimensions as one. Unlike a size of -1, this works where it has no columns."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def as_rows(x: Tensor, width: int) -> tuple[Tensor, int]:
    """`x` as evenly spaced dense rows of `width` elements, and their spacing. Copies only if no view does that."""
    if x.is_contiguous():
        return x, width
    rows = x.reshape(-1, width)
    if rows.stride(1) != 1 or rows.shape[0] == 1:
        return rows.contiguous(), width
    return rows, rows.stride(0)


def dense(x: Tensor | None) -> Tensor | None:
    """`x.contiguous()`, for a tensor that may be None."""
    return None if x is None else x.contiguous()


def with_dense_rows(x: Tensor) -> Tensor:
    """`x` with a last stride of 1. It is copied only if it has another."""
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def empty_dense(x: Tensor, dtype: torch.dtype) -> Tensor:
    """An uninitialised contiguous tensor with the shape and device of `x`."""
    return _noted(torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format))


def empty(x: Tensor, shape: Sequence[int], dtype: torch.dtype | None, strides: Sequence[int] | None = None) -> Tensor:
    """An uninitialised tensor on the device of `x`, by default contiguous and of its dtype."""
    if strides is None:
        return _noted(x.new_empty(shape, dtype=dtype))
    return _noted(x.new_empty_strided(shape, strides, dtype=dtype))


def _noted(allocation: Tensor) -> Tensor:
    if recording := this_thread.recording:
        recording.allocations.append(allocation)
    return allocation


def vector_size(sizes: int) -> int:
    """Elements that a kernel may move at once, given the bitwise or of all its widths and strides."""
    return math.gcd(sizes, _VECTOR)


def access(width: int, *strides: int) -> tuple[int, bool]:
    """VEC and ENDS of a kernel that moves rows of `width` elements in matrices with these strides.

    Wide accesses need a row's aligned bulk to start at the same column in all of the matrices.
    """
    offset = strides[0] % _VECTOR
    for stride in strides:
        if stride % _VECTOR != offset:
            return 1, False
    if not offset and not width % _VECTOR:
        return _VECTOR, False
    return (_VECTOR, True) if width >= _NARROWEST_CUT else (1, False)


def bulk_width(width: int, ends: bool) -> int:
    """The columns of a row that a kernel's blocks must cover."""
    return max((width - _VECTOR + 1) // _VECTOR * _VECTOR, 1) if ends else width


def padded_width(width: int) -> int:
    """`width` rounded up to whole vectors."""
    return ceil_div(width, _VECTOR) * _VECTOR


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()
