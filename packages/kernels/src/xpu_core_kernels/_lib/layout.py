"""How tensors of any shape and strides reach kernels that work on rows."""

import torch
from torch import Tensor

_VECTOR = 8
"""Elements in the widest access: 16 bytes of a 16-bit type."""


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
    return 1 if sizes % _VECTOR else _VECTOR


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
