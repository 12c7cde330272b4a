"""How tensors of any shape and strides reach kernels that work on rows."""

import math

import torch
from torch import Tensor

_VECTOR = 8
"""Elements in the widest access: 16 bytes of a 16-bit type."""
_NARROWEST_CUT = 64
"""Of narrower rows, the ends would be too large a part."""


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
    """`x` without gaps, or None for None."""
    return None if x is None else x.contiguous()


def empty_dense(like: Tensor, dtype: torch.dtype) -> Tensor:
    """An uninitialised contiguous tensor with the shape and device of `like`."""
    return torch.empty_like(like, dtype=dtype, memory_format=torch.contiguous_format)


def vector_size(sizes: int) -> int:
    """Elements that a kernel may move at once, given the bitwise or of all its widths and strides."""
    return math.gcd(sizes, _VECTOR)


def access(width: int, *strides: int) -> tuple[int, bool]:
    """VEC and ENDS of a kernel that moves rows of `width` elements in matrices with these strides.

    A row's bulk must start at the same column in all of them.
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


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
