"""The tiles and launches behind attention over a flat list of tokens."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from xpu_core_kernels._lib.device import Device, device_of, leaves_matrix_engine_idle
from xpu_core_kernels._lib.layout import ceil_div, dense, next_power_of_2
from xpu_core_kernels._lib.tiles import LANES, Tile
from xpu_core_kernels._ops.attention.packed.kernels import (
    packed_attention_backward_keys,
    packed_attention_backward_queries,
    packed_attention_forward,
)

#: Wider sums would spill, beside the scores and the operands.
_WIDEST_INTEL_PART = 64


class Options(NamedTuple):
    scale: float
    softcap: float
    """0 if the scores are not capped."""


class Blocks(NamedTuple):
    """A program owns `own` tokens, and visits the others `step` at a time."""

    own: int
    step: int
    warps: int
    stages: int = 1
    lanes: int = LANES


def can_launch(q: Tensor, v: Tensor) -> bool:
    """The kernels need the matrix engine, which is for 16-bit floats, and a head that fits the registers."""
    if q.itemsize != 2 or q.shape[-1] != v.shape[-1] or q.shape[-1] % 8:
        return False
    target = device_of(q).target
    if target is None:
        return q.shape[-1] <= 256
    # A head is a surface for 2D block messages, which must start at a multiple of 64 bytes.
    has_blocks = {"dpas", "block_io"} <= target.features and not leaves_matrix_engine_idle(q.device)
    return has_blocks and q.shape[-1] in (32, 64, 96, 128)


def blocks_for(device: Device, kernel: Any, width: int) -> Blocks:
    if device.target is not None:  # Each warp takes 8 rows, which is one product of the matrix engine.
        return Blocks(64, 32 if width <= 64 else 16, 8, lanes=16)
    if not device.is_cuda:
        return Blocks(32, 32, 1)
    if width > 128:
        return Blocks(64, 32, 8 if kernel is packed_attention_backward_keys else 4, 2)
    return Blocks(64, 32 if kernel is packed_attention_backward_keys else 64, 4, 2)


def _launch(kernel: Any, heads: int, tensors: tuple[Any, ...], options: Options) -> None:
    """`tensors` begin with the queries and the keys. A program takes one of `heads`."""
    (tokens, query_heads, size), device = tensors[0].shape, device_of(tensors[0])
    width = max(next_power_of_2(size), 16)
    blocks = blocks_for(device, kernel, width)
    tile = Tile(blocks.own, width, blocks.warps, whole_rows=True, stages=blocks.stages, lanes=blocks.lanes)
    programs, has_block_io = heads * ceil_div(tokens, blocks.own), device.target is not None
    constants = [options.softcap > 0, query_heads, query_heads // tensors[1].shape[1], size, width]
    constants += [blocks.own, blocks.step, blocks.stages, has_block_io]
    if kernel is not packed_attention_backward_keys:
        part = min(width, _WIDEST_INTEL_PART) if has_block_io else width
        programs, constants = programs * (width // part), [*constants, part]
    if programs:
        device.launch(kernel, programs, tile, tensors, (tokens, *options), tuple(constants))


def allocate(q: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty((q.shape[1], len(q)), dtype=torch.float32)


def forward(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, starts: Tensor, ends: Tensor, options: Options
) -> tuple[Tensor, Tensor]:
    """The result, and the logarithm of each softmax's denominator. `q`, `k` and `v` are contiguous."""
    outputs = allocate(q)
    _launch(packed_attention_forward, q.shape[1], (q, k, v, starts, ends, dense(sinks), *outputs), options)
    return outputs


def allocate_gradients(dy: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: object) -> tuple[Tensor, ...]:
    dq, means = allocate(q)
    return dq, k.new_empty(k.shape), v.new_empty(v.shape), means


def backward(
    dy: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    y: Tensor,
    log_totals: Tensor,
    starts: Tensor,
    ends: Tensor,
    options: Options,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of `q`, `k` and `v`, and `sum(y * dy)` for each head and token."""
    dy, (dq, dk, dv, means) = dy.contiguous(), allocate_gradients(dy, q, k, v)
    _launch(
        packed_attention_backward_queries, q.shape[1], (q, k, v, starts, ends, dy, log_totals, y, means, dq), options
    )
    for outputs in [(dk, dv)] if device_of(q).target is None else [(dk, None), (None, dv)]:
        _launch(packed_attention_backward_keys, k.shape[1], (q, k, v, ends, dy, log_totals, means, *outputs), options)
    return dq, dk, dv, means
