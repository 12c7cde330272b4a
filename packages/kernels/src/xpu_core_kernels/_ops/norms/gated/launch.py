"""The launches behind the gated norm."""

from typing import NamedTuple

import torch
from torch import Tensor

from xpu_core_kernels._lib.device import Device, device_of
from xpu_core_kernels._lib.layout import access, as_rows, bulk_width, ceil_div, empty_dense
from xpu_core_kernels._lib.tiles import Budget, Tile, Tiling
from xpu_core_kernels._ops.norms.gated.kernels import gated_norm_backward, gated_norm_forward, gated_norm_sums
from xpu_core_kernels._ops.norms.planning import aligned_parameter, row_shares

_FORWARD = Tiling(
    cuda=lambda gpu: [Budget(16, 4, 4, max_columns=512), Budget(32, 1, 16), Budget(8, 8, 8)],
    intel=lambda gpu: gpu.single_rows(2, 64),
)
_BACKWARD = Tiling(
    cuda=lambda gpu: [
        Budget(8, 1, 4, prefetch_bytes=gpu.room, warps_per_core=16, max_stages=3),
        Budget(16, 4, 16, prefetch_bytes=gpu.room, warps_per_core=8, max_stages=3),
        Budget(8, 4, 4, prefetch_bytes=gpu.room),
    ],
    intel=lambda gpu: gpu.single_rows(8 if gpu.has_costly_ends else 4, 64),
)
_SUMS = Tiling(cuda=lambda gpu: [Budget(8, 8, 8)], intel=lambda gpu: gpu.single_rows(2, 8))


class Options(NamedTuple):
    eps: float
    group_size: int
    norm_first: bool
    """Whether the gate is applied after the norm."""


def forward(x: Tensor, gate: Tensor | None, weight: Tensor | None, options: Options) -> Tensor:
    eps, size, norm_first = options
    y = empty_dense(x, x.dtype)
    if not (elements := x.numel()):
        return y
    device, width = device_of(x), x.shape[-1]
    height, groups = elements // width, width // size
    x, x_stride = as_rows(x, width)
    gate, gate_stride = (None, width) if gate is None else as_rows(gate, width)
    vector, ends = access(size, width, x_stride, gate_stride)
    tile = _tile(device, _FORWARD, size, x.itemsize, vector, ends)
    device.launch(
        gated_norm_forward,
        ceil_div(height, tile.rows) * groups,
        tile,
        (x, gate, aligned_parameter(weight, ends), y),
        (height, groups, size, x_stride, gate_stride, eps),
        (norm_first, tile.rows, tile.columns, tile.whole_rows, vector, ends),
    )
    return y


def empty_gradients(
    x: Tensor, gate: Tensor | None, weight: Tensor | None, want_weight: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """An operator cannot return None, so a gradient that is not wanted is empty."""
    dgate = x.new_empty(0) if gate is None else empty_dense(gate, gate.dtype)
    dweight = empty_dense(weight, weight.dtype) if want_weight and weight is not None else x.new_empty(0)
    return empty_dense(x, x.dtype), dgate, dweight


def gradients(
    dy: Tensor, x: Tensor, gate: Tensor | None, weight: Tensor | None, options: Options, want_weight: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `x`, the gate and the weight."""
    eps, size, norm_first = options
    dx, dgate, dweight = empty_gradients(x, gate, weight, want_weight)
    if not (elements := x.numel()):
        return dx, dgate, dweight.zero_()
    device, width = device_of(x), x.shape[-1]
    height, groups = elements // width, width // size
    item_bytes = max(x.itemsize, dgate.itemsize)
    (dy, dy_stride), (x, x_stride) = as_rows(dy, width), as_rows(x, width)
    gate, gate_stride = (None, width) if gate is None else as_rows(gate, width)
    vector, ends = access(size, width, dy_stride, x_stride, gate_stride)
    inputs, sizes = (
        (dy, x, gate, aligned_parameter(weight, ends)),
        (height, groups, size, dy_stride, x_stride, gate_stride),
    )
    tile = _tile(device, _BACKWARD, size, item_bytes, vector, ends)

    sums = None
    if not tile.whole_rows:
        sums = x.new_empty((height, groups, 2), dtype=torch.float32)
        scan = _tile(device, _SUMS, size, item_bytes, vector, ends)
        constants = (norm_first, scan.rows, scan.columns, vector, ends)
        device.launch(gated_norm_sums, ceil_div(height, scan.rows) * groups, scan, (*inputs, sums), sizes, constants)

    blocks = groups * ceil_div(bulk_width(size, ends), tile.columns)
    shares = row_shares(device, tile, height, blocks, ends, dweight.dtype == torch.float32)
    partial = x.new_empty((shares, width), dtype=torch.float32) if dweight.numel() else None
    device.launch(
        gated_norm_backward,
        shares * blocks,
        tile,
        (*inputs, sums, dx, None if gate is None else dgate, partial),
        (*sizes, shares, eps),
        (norm_first, tile.rows, tile.columns, tile.stages, vector, ends),
    )
    return dx, dgate, dweight if partial is None else dweight.copy_(partial.sum(0))


def _tile(device: Device, tiling: Tiling, size: int, item_bytes: int, vector: int, ends: bool) -> Tile:
    tile = device.tile(tiling, size, item_bytes, vector, ends)
    # With ENDS a program must take one row. Each row's bulk starts at a column of its own, and the backward kernel
    # loads the weight and sums its gradient for only one such column.
    return tile._replace(rows=1, warps=max(tile.warps // tile.rows, 1)) if ends else tile
