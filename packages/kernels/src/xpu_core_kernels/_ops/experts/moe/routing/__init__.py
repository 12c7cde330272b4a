"""Sorting the tokens' choices by expert, and moving rows into that order and back.

Each of the `tokens * k` choices gets a row of the sorted matrices, which `rows` holds. With E experts, group `g` has
the rows from `bounds[g]` to `bounds[g + 1]`. Group E holds the choices of no expert, and group E + 1 the ids out of
range. Nothing is computed for these two.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from xpu_core_kernels._lib.device import device_of
from xpu_core_kernels._lib.errors import InputError
from xpu_core_kernels._lib.layout import as_rows, ceil_div, dense, vector_size
from xpu_core_kernels._lib.tiles import Budget, Tiling
from xpu_core_kernels._ops.experts.moe.routing.kernels import moe_combine, moe_sort, moe_spread

_MOST_CHOICES = 2**30
_SORT = Tiling(cuda=lambda gpu: [Budget(8, 32, 32)], intel=lambda gpu: gpu.stacked_rows(4))
_MOVE = Tiling(cuda=lambda gpu: [Budget(8, 1, 4, min_columns=256)], intel=lambda gpu: gpu.single_rows(2, 8))


class Order(NamedTuple):
    """The choices sorted by expert."""

    rows: Tensor
    bounds: Tensor


def expert_count(bounds: Tensor) -> int:
    return len(bounds) - 3


def allocate(experts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return experts.new_empty(experts.shape, dtype=torch.int32), experts.new_empty(count + 3, dtype=torch.int32)


def sort(experts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`rows` and `bounds`. Within a group the choices keep their order, so that sums over it repeat exactly."""
    choices = experts.numel()
    if choices > _MOST_CHOICES:
        raise InputError(f"moe: experts has {choices} entries; split the tokens so that it has at most 2**30.")
    rows, bounds = allocate(experts, count)
    if not choices:
        return rows, bounds.zero_()
    device = device_of(experts)
    tile = device.tile(_SORT, _MOST_CHOICES, 8)
    device.launch(moe_sort, count + 2, tile, (dense(experts), rows, bounds), (choices, count), (tile.columns,))
    return rows, bounds


def spread(x: Tensor, order: Order, dtype: torch.dtype) -> Tensor:
    """The sorted matrix that has each token's row of `x` once for each of its experts."""
    rows, bounds = order
    (tokens, k), width = rows.shape, x.shape[1]
    result = x.new_empty((tokens * k, width), dtype=dtype)
    if result.numel():
        x, stride = as_rows(x, width)
        device, vector = device_of(x), _vector(width | stride)
        tile = device.tile(_MOVE, width, x.itemsize, vector)
        blocks = ceil_div(width, tile.columns)
        scalars = expert_count(bounds), k, width, blocks, stride
        device.launch(moe_spread, tokens * blocks, tile, (x, result, rows, bounds), scalars, (tile.columns, vector))
    return result


def combine(answers: Tensor, weights: Tensor | None, order: Order, dtype: torch.dtype) -> Tensor:
    """For each token, the sum of its rows of the sorted matrix `answers`."""
    rows, bounds = order
    (tokens, k), width = rows.shape, answers.shape[1]
    result = answers.new_empty((tokens, width), dtype=dtype)
    if not answers.numel():
        return result.zero_()
    device, vector = device_of(answers), _vector(width)
    tile = device.tile(_MOVE, width, answers.itemsize, vector)
    blocks = ceil_div(width, tile.columns)
    tensors, scalars = (answers, dense(weights), result, rows, bounds), (expert_count(bounds), k, width, blocks)
    device.launch(moe_combine, tokens * blocks, tile, tensors, scalars, (tile.columns, vector))
    return result


def _vector(sizes: int) -> int:
    return 8 if vector_size(sizes) == 8 else 1
