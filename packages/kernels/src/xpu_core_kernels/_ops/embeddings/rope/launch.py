"""The launch behind rope: the layout of its results, and how heads become rows."""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from xpu_core_kernels._lib.device import device_of
from xpu_core_kernels._lib.layout import ceil_div, empty, vector_size, with_dense_rows
from xpu_core_kernels._lib.shortcuts import with_shortcuts
from xpu_core_kernels._lib.tiles import Budget, Tiling
from xpu_core_kernels._ops.embeddings.rope.kernels import rope_rotate

_ROPE = Tiling(
    cuda=lambda gpu: (
        [Budget(8, 1, 1)]
        if gpu.ragged
        else [Budget(16, 1, 1, max_columns=128), Budget(16, 2, 2, max_columns=256), Budget(16, 4, 4)]
    ),
    intel=lambda gpu: gpu.stacked_rows(2),
    cpu=Budget(8, 1, 1, min_columns=128),
)
_ROPE_OF_GROUPS = dataclasses.replace(_ROPE, cuda=lambda gpu: [Budget(8, 1, 1)])
_WIDEST_IN_PLACE = 256
"""Every tile holds a row of this width whole."""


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
    tiling: Tiling
    tokens: int
    width: int
    part: int
    scalars: tuple[int, ...]
    constants: tuple[int, ...]


def allocate(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Room for the rotated `x`."""
    return x.new_empty_strided(x.shape, _result_strides(x.shape, with_dense_rows(x).stride()), dtype=dtype)


@with_shortcuts(tensors=4)
def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
    q_dtype, k_dtype = rotation.q_dtype, rotation.k_dtype
    q_shape, k_shape, q_in, k_in = q.shape, k.shape, q.stride(), k.stride()
    batch, q_heads, length, size = q_shape
    if not batch * (q_heads + k_shape[1]) * length * size:
        return allocate(q, q_dtype), allocate(k, k_dtype)
    if q_in[3] != 1 or k_in[3] != 1:
        q, k = with_dense_rows(q), with_dense_rows(k)
        q_in, k_in = q.stride(), k.stride()
    cos, sin = _laid_out_alike(cos, sin)
    geometry = _geometry(q_shape, k_shape, cos.shape, q_in, k_in, cos.stride(), rotation, False)
    q_out, k_out = empty(q, q_shape, q_dtype, geometry.q_strides), empty(k, k_shape, k_dtype, geometry.k_strides)
    _launch((q, k, cos, sin, q_out, k_out), geometry)
    return q_out, k_out


def has_layout_of_result(x: Tensor) -> bool:
    """Whether `rotate` would give its result the strides of `x`, in the dimensions where they matter."""
    triples = zip(x.shape, x.stride(), _result_strides(x.shape, x.stride()), strict=True)
    return all(size == 1 or own == other for size, own, other in triples)


def can_overwrite(x: Tensor, dtype: torch.dtype, rotated: int) -> bool:
    """Whether `rotate_in_place` takes `x`, for a result of `dtype`. No two of its elements may share an address."""
    extent = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride < extent:
            return False
        extent += (size - 1) * stride
    return x.dtype == dtype and x.stride(3) == 1 and x.numel() > 0 and rotated <= _WIDEST_IN_PLACE


def rotate_in_place(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
    """Only the elements that turn are moved. Whatever else saved `q` or `k` then fails in its backward pass."""
    _overwrite(q, k, cos, sin, rotation)
    torch.autograd.graph.increment_version((q, k))
    return q.detach(), k.detach()


@with_shortcuts(tensors=4)
def _overwrite(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, rotation: Rotation) -> None:
    cos, sin = _laid_out_alike(cos, sin)
    q_shape, k_shape = ((*each.shape[:3], cos.shape[-1]) for each in (q, k))
    geometry = _geometry(q_shape, k_shape, cos.shape, q.stride(), k.stride(), cos.stride(), rotation, True)
    _launch((q, k, cos, sin, q, k), geometry)


def _laid_out_alike(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    strides = cos.stride()
    if strides[-1] == 1 and strides == sin.stride():
        return cos, sin
    return cos.clone(memory_format=torch.contiguous_format), sin.clone(memory_format=torch.contiguous_format)


def _launch(tensors: tuple[Tensor, ...], geometry: _Geometry) -> None:
    q, (_, _, tiling, tokens, width, part, scalars, constants) = tensors[0], geometry
    device = device_of(q)
    tile = device.tile(tiling, width, q.itemsize, part)
    programs = tokens * ceil_div(width, tile.columns)
    device.launch(rope_rotate, programs, tile, tensors, scalars, (*constants, tile.rows, tile.columns))


def _result_strides(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """Dense strides, with a token's heads side by side if the input has them so, as projections give them."""
    _, heads, length, size = shape
    if strides[1] < strides[2]:
        return length * heads * size, size, heads * size, 1
    return length * heads * size, length * size, size, 1


@functools.lru_cache(maxsize=64)
def _geometry(
    q_shape: tuple[int, ...],
    k_shape: tuple[int, ...],
    table_shape: torch.Size,
    q_in: tuple[int, ...],
    k_in: tuple[int, ...],
    table: tuple[int, ...],
    rotation: Rotation,
    in_place: bool,
) -> _Geometry:
    """The layouts and scalars of a launch. They are cached, since every layer of a model has the same."""
    _, _, interleaved, second, third, inverse = rotation
    (batch, q_heads, length, size), k_heads, rotated = q_shape, k_shape[1], table_shape[-1]
    q_out, k_out = (q_in, k_in) if in_place else (_result_strides(q_shape, q_in), _result_strides(k_shape, k_in))
    layouts = [(q_heads, q_in), (k_heads, k_in), (q_heads, q_out), (k_heads, k_out)]
    # As many heads to a row as align it, and more if they fill its blocks better.
    group = math.gcd(8, q_heads, k_heads)
    if in_place or not size % 8 or size * group % 8 or any(heads and each[1] != size for heads, each in layouts):
        group = 1
    rows = [stride if heads else 0 for heads, each in layouts for stride in (each[0], each[1] * group, each[2])]
    tables = (table[0] if len(table) == 4 else 0, table[-3] if table_shape[-3] > 1 else 0, table[-2], second, third)
    vector = vector_size(functools.reduce(operator.or_, rows, size * group))
    half = 0 if interleaved and len(table) == 3 else rotated // 2
    part = vector_size(functools.reduce(operator.or_, tables, vector | size | rotated | half))
    scalars = (batch, size * group, size, rotated, q_heads // group, k_heads // group, *rows, *tables, int(inverse))
    constants = interleaved, len(table) == 4, in_place, *((size, rotated) if group > 1 else (0, 0)), vector, part
    tiling = _ROPE_OF_GROUPS if group > 1 else _ROPE
    return _Geometry(q_out, k_out, tiling, batch * length, size * group, part, scalars, constants)
