"""The tiles and launches behind `attention`."""

import functools
import operator
from typing import NamedTuple

import torch
from torch import Tensor

from xpu_core_kernels._lib.device import Device, device_of
from xpu_core_kernels._lib.layout import ceil_div, dense, next_power_of_2, vector_size, with_dense_rows
from xpu_core_kernels._lib.tiles import LANES, Tile
from xpu_core_kernels._ops.attention.cache import position_argument
from xpu_core_kernels._ops.attention.cached.kernels import attention_merge, attention_scan

_MOST_SPLITS = 64
_SHORTEST_SPLIT = 64


class Options(NamedTuple):
    scale: float
    window: int
    """0 if every token in the cache is seen."""
    softcap: float
    """0 if the scores are not capped."""


class Plan(NamedTuple):
    """At each step, a program takes `tokens` tokens for `heads` query heads."""

    dot: bool
    heads: int
    tokens: int
    warps: int
    programs_per_core: int
    stages: int = 1
    lanes: int = LANES


def plan_for(device: Device, group: int, width: int, item_bytes: int, vector: int) -> Plan:
    """For `group` query heads to each head of the cache, which a block of `width` columns holds."""
    if device.is_cuda and item_bytes == 2:
        return Plan(True, 16, min(8192 // width, 64), 4, programs_per_core=3, stages=2)
    # For each of its heads, a lane holds as many elements of the query and of the sums as it loads at once.
    per_lane = min(vector, 16 // item_bytes)
    heads, warps, lanes = 4, 4 if device.is_cuda else 1, LANES
    if device.target is not None:
        heads, warps, lanes = 1 if device.target.register_bytes < 64 else 4 if width <= 128 else 2, 8, 16
        warps = min(max(warps, width // (per_lane * lanes)), 32)
    tokens = max(per_lane * lanes * warps // width, 1)
    return Plan(False, min(heads, next_power_of_2(group)), tokens, warps, programs_per_core=8, lanes=lanes)


def _block_width(size: int) -> int:
    return max(next_power_of_2(size), 16)


def allocate(q: Tensor, keys: Tensor, values: Tensor, *rest: object) -> Tensor:
    return q.new_empty((*q.shape[:-1], values.shape[-1]))


def attend(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    position: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    options: Options,
) -> Tensor:
    y = allocate(q, keys, values)
    if not y.numel():
        return y
    device, keys, values = device_of(q), with_dense_rows(keys), with_dense_rows(values)
    (batch, cache_heads, capacity, size), heads, value_size = keys.shape, q.shape[1], values.shape[-1]
    group, window = heads // cache_heads, min(options.window or capacity, capacity)
    widths = _block_width(size), _block_width(value_size)
    strides = (*keys.stride()[:-1], *values.stride()[:-1])
    vector = vector_size(functools.reduce(operator.or_, strides, size | value_size))
    plan = plan_for(device, group, max(widths), q.itemsize, vector)
    tile = Tile(plan.tokens, max(widths), plan.warps, whole_rows=True, lanes=plan.lanes)
    # The host does not know how many tokens there are, so it takes as many splits as would fill the device.
    programs = batch * cache_heads * ceil_div(group, plan.heads)
    splits = min(
        max(device.cores * plan.programs_per_core // programs, 1), ceil_div(window, _SHORTEST_SPLIT), _MOST_SPLITS
    )
    parts = batch * heads * splits if splits > 1 else 1
    sums, statistics = (q.new_empty((parts, width), dtype=torch.float32) for width in (value_size, 2))
    position, position_stride = position_argument(position)
    mask = None if mask is None else with_dense_rows(mask)
    sizes = cache_heads, group, capacity, window, splits, position_stride, 0 if mask is None else mask.stride(0)
    device.launch(
        attention_scan,
        programs * splits,
        tile,
        (q.contiguous(), keys, values, position, mask, dense(sinks), y, sums, statistics),
        (*sizes, *strides, options.scale, options.softcap),
        (options.softcap > 0, size, value_size, *widths, vector, plan.dot, plan.heads, plan.tokens, plan.stages),
    )
    if splits > 1:
        merge = Tile(_MOST_SPLITS, 16, 1 if device.target is None else 4, whole_rows=False, lanes=tile.lanes)
        programs, constants = (
            batch * heads * ceil_div(value_size, merge.columns),
            (value_size, merge.rows, merge.columns),
        )
        device.launch(attention_merge, programs, merge, (sums, statistics, y), (splits,), constants)
    return y
