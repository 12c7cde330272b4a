"""The launch behind rope: the layout of its results, and how heads become rows."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from xpu_core_kernels._lib.device import device_of
from xpu_core_kernels._lib.layout import ceil_div, vector_size, with_dense_rows
from xpu_core_kernels._lib.tiles import Budget, Tiling
from xpu_core_kernels._ops.embeddings.rope.kernels import rope_rotate

_ROPE = Tiling(
    cuda=lambda gpu: [Budget(8 if gpu.ragged else 16, 1, 1)],
    intel=lambda gpu: gpu.stacked_rows(2),
    cpu=Budget(8, 1, 1, min_columns=128),
)


class Rotation(NamedTuple):
    """The options of one launch."""

    q_dtype: torch.dtype
    k_dtype: torch.dtype
    interleaved: bool
    second: int = 0
    """The column of each half at which a table of three planes changes to its second plane."""
    third: int = 0
    inverse: bool = False
    """Apply the transpose of the rotation, which gives its gradient."""


class _Geometry(NamedTuple):
    q_strides: tuple[int, ...]
    k_strides: tuple[int, ...]
    width: int
    vector: int
    part: int
    scalars: tuple[int, ...]


def allocate(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Room for the rotated `x`."""
    return x.new_empty_strided(x.shape, _result_strides(x.shape, with_dense_rows(x).stride()), dtype=dtype)


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
    q_dtype, k_dtype, interleaved, second, third, inverse = rotation
    q_shape, k_shape, q_in, k_in, table = q.shape, k.shape, q.stride(), k.stride(), cos.stride()
    batch, q_heads, length, size = q_shape
    if not batch * (q_heads + k_shape[1]) * length * size:
        return allocate(q, q_dtype), allocate(k, k_dtype)
    if q_in[3] != 1 or k_in[3] != 1:
        q, k = with_dense_rows(q), with_dense_rows(k)
        q_in, k_in = q.stride(), k.stride()
    if table[-1] != 1 or table != sin.stride():
        cos, sin = (each.clone(memory_format=torch.contiguous_format) for each in (cos, sin))
        table = cos.stride()
    q_strides, k_strides, width, vector, part, scalars = _geometry(
        q_shape, k_shape, cos.shape, q_in, k_in, table, interleaved, second, third
    )
    q_out, k_out = _empty(q, q_in, q_strides, q_dtype), _empty(k, k_in, k_strides, k_dtype)
    device = device_of(q)
    tile = device.tile(_ROPE, width, q.itemsize, part)
    device.launch(
        rope_rotate,
        batch * length * ceil_div(width, tile.columns),
        tile,
        (q, k, cos, sin, q_out, k_out),
        (*scalars, int(inverse)),
        (interleaved, len(table) == 4, vector, part, tile.rows, tile.columns),
    )
    return q_out, k_out


def _result_strides(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """Dense strides, with a token's heads side by side if the input has them so, as projections give them."""
    _, heads, length, size = shape
    if strides[1] < strides[2]:
        return length * heads * size, size, heads * size, 1
    return length * heads * size, length * size, size, 1


def _empty(x: Tensor, x_strides: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if strides == x_strides and dtype is x.dtype:
        return torch.empty_like(x)  # This takes half the time of `new_empty_strided`.
    return x.new_empty_strided(x.shape, strides, dtype=dtype)


@functools.lru_cache(maxsize=64)
def _geometry(
    q_shape: torch.Size,
    k_shape: torch.Size,
    table_shape: torch.Size,
    q_in: tuple[int, ...],
    k_in: tuple[int, ...],
    table: tuple[int, ...],
    interleaved: bool,
    second: int,
    third: int,
) -> _Geometry:
    """The layouts and scalars of a launch. They are cached, since every layer of a model has the same."""
    (batch, q_heads, _, size), k_heads, rotated = q_shape, k_shape[1], table_shape[-1]
    q_out, k_out = _result_strides(q_shape, q_in), _result_strides(k_shape, k_in)
    layouts = [(q_heads, q_in), (k_heads, k_in), (q_heads, q_out), (k_heads, k_out)]
    group = 8 // math.gcd(size, 8)
    if any(heads and (heads % group or strides[1] != size) for heads, strides in layouts):
        group = 1
    rows = [stride if heads else 0 for heads, each in layouts for stride in (each[0], each[1] * group, each[2])]
    tables = (table[0] if len(table) == 4 else 0, table[-3] if table_shape[-3] > 1 else 0, table[-2], second, third)
    vector = vector_size(functools.reduce(operator.or_, rows, size * group))
    half = 0 if interleaved and len(table) == 3 else rotated // 2
    part = vector_size(functools.reduce(operator.or_, tables, vector | size | rotated | half))
    scalars = (batch, size * group, size, rotated, q_heads // group, k_heads // group, *rows, *tables)
    return _Geometry(q_out, k_out, size * group, vector, part, scalars)
