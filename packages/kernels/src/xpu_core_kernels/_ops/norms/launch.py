"""The launches behind all three norms."""

import torch
from torch import Tensor

from xpu_core_kernels._lib.device import device_of
from xpu_core_kernels._lib.layout import as_rows, ceil_div, dense, empty_dense, vector_size
from xpu_core_kernels._lib.operator import define, is_plain
from xpu_core_kernels._lib.tiles import Budget, Tiling
from xpu_core_kernels._ops.norms.kernels import column_sums, norm_backward, norm_forward, norm_row_sums

_NORM_FORWARD = Tiling(
    cuda=lambda room: Budget(32, 1, 16, max_lane_bytes=128),
    intel=lambda gpu: gpu.whole_rows()._replace(ragged_per_lane=gpu.per_lane // 2),
)
_RMS_NORM_BACKWARD = Tiling(
    cuda=lambda room: Budget(16, 2, 16, max_lane_bytes=64, prefetch_bytes=room, warps_per_core=8),
    intel=lambda gpu: gpu.single_rows(2, gpu.max_warps)._replace(ragged_per_lane=gpu.per_lane // 4),
)
_LAYER_NORM_BACKWARD = Tiling(
    cuda=lambda room: Budget(16, 4, 8, max_lane_bytes=128, prefetch_bytes=room, warps_per_core=12),
    intel=lambda gpu: gpu.single_rows(2, gpu.max_warps),
)
_NORM_ROW_SUMS = Tiling(cuda=lambda room: Budget(16, 8, 8), intel=lambda gpu: gpu.single_rows(2, gpu.warps))
_COLUMN_SUMS = Tiling(cuda=lambda room: Budget(16, 8, 8), intel=lambda gpu: gpu.stacked_rows(2), cpu=Budget(8, 1, 1))
_SUM_COLUMNS = 16
"""Columns per program of `column_sums`: few, so that a narrow weight still spreads over many cores."""


def forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    y: Tensor,
    total: Tensor | None,
    moments: Tensor | None,
    eps: float,
    offset: float,
    round_first: bool,
) -> None:
    """Fill `y` with the norm of `x`, or of `x + residual`, which then goes to `total`. `moments` asks for LayerNorm."""
    device = device_of(x)
    height, width, programs, warps, rows, columns, whole = device.grid(_NORM_FORWARD, x.shape, x.itemsize)
    if not programs:
        return
    x, x_stride = as_rows(x, width)
    residual, residual_stride = (None, 0) if residual is None else as_rows(residual, width)
    vector = vector_size(width | x_stride | residual_stride)
    device.launch(
        norm_forward,
        programs,
        warps,
        (x, residual, dense(weight), dense(bias), y, total, moments),
        (height, width, x_stride, residual_stride, eps, offset),
        (round_first, rows, columns, whole, vector),
    )


def gradients(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    dsum: Tensor | None,
    moments: Tensor | None,
    eps: float,
    offset: float,
    dweight_dtype: torch.dtype | None,
    dbias_dtype: torch.dtype | None,
    in_place: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of x (with `dsum` added), weight and bias. A dtype of None means that one is not wanted."""
    if in_place and is_plain(dy, x, weight, dsum) and dy.is_contiguous() and dy.dtype == x.dtype:
        dx, dweight, dbias = dy, _vector(x, dweight_dtype), _vector(x, dbias_dtype)
        _fill(dy, x, weight, dsum, moments, dx, dweight, dbias, eps, offset)
        torch.autograd.graph.increment_version(dy)
    else:
        dx, dweight, dbias = _backward_op(dy, x, weight, dsum, moments, eps, offset, dweight_dtype, dbias_dtype)
    return dx, None if dweight_dtype is None else dweight, None if dbias_dtype is None else dbias


def _vector(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Room for a parameter's gradient. An operator cannot return None, so an unwanted one is empty."""
    return x.new_empty(0 if dtype is None else x.shape[-1], dtype=dtype)


def _allocate(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    dsum: Tensor | None,
    moments: Tensor | None,
    eps: float,
    offset: float,
    dweight_dtype: torch.dtype | None,
    dbias_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor]:
    return empty_dense(x, x.dtype), _vector(x, dweight_dtype), _vector(x, dbias_dtype)


def _backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    dsum: Tensor | None,
    moments: Tensor | None,
    eps: float,
    offset: float,
    dweight_dtype: torch.dtype | None,
    dbias_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor]:
    outputs = _allocate(dy, x, weight, dsum, moments, eps, offset, dweight_dtype, dbias_dtype)
    _fill(dy, x, weight, dsum, moments, *outputs, eps, offset)
    return outputs


def _fill(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    dsum: Tensor | None,
    moments: Tensor | None,
    dx: Tensor,
    dweight: Tensor,
    dbias: Tensor,
    eps: float,
    offset: float,
) -> None:
    if not x.numel():
        dweight.zero_()
        dbias.zero_()
        return
    width = x.shape[-1]
    height = x.numel() // width
    device = device_of(x)
    item_bytes = max(each.itemsize for each in (dy, x, weight, dsum) if each is not None)
    tile = device.tile(_RMS_NORM_BACKWARD if moments is None else _LAYER_NORM_BACKWARD, width, item_bytes)
    weight, moments = dense(weight), dense(moments)
    dy, dy_stride = as_rows(dy, width)
    x, x_stride = as_rows(x, width)
    dsum, dsum_stride = (None, 0) if dsum is None else as_rows(dsum, width)
    vector = vector_size(width | dy_stride | x_stride | dsum_stride)

    sums = None
    if not tile.whole_rows:
        sums = x.new_empty((height, 2), dtype=torch.float32)
        scan = device.tile(_NORM_ROW_SUMS, width, item_bytes)
        device.launch(
            norm_row_sums,
            ceil_div(height, scan.rows),
            scan.warps,
            (dy, x, weight, moments, sums),
            (height, width, dy_stride, x_stride, offset),
            (scan.rows, scan.columns, vector),
        )

    blocks = ceil_div(width, tile.columns)
    row_tiles = ceil_div(height, tile.rows)
    # A long running sum in one register loses digits that a float32 result would show.
    longest_sum = 16 if torch.float32 in (dweight.dtype, dbias.dtype) else 1024
    wave = max(device.cores * tile.programs_per_core // blocks, 1)
    groups = min(row_tiles, wave * ceil_div(row_tiles, wave * longest_sum))
    partials = [x.new_empty((groups, width), dtype=torch.float32) if out.numel() else None for out in (dweight, dbias)]
    device.launch(
        norm_backward,
        groups * blocks,
        tile.warps,
        (dy, x, weight, dsum, moments, sums, dx, *partials),
        (height, width, dy_stride, x_stride, dsum_stride, groups, eps, offset),
        (tile.rows, tile.columns, tile.stages, tile.register_bound and dsum is None, vector),
    )
    pairs = [(partial, out) for partial, out in zip(partials, (dweight, dbias), strict=True) if partial is not None]
    if pairs:
        tile = device.tile(_COLUMN_SUMS, _SUM_COLUMNS, torch.float32.itemsize)
        device.launch(
            column_sums,
            len(pairs) * ceil_div(width, tile.columns),
            tile.warps,
            (*pairs[0], *(pairs[1] if len(pairs) > 1 else (None, None))),
            (groups, width),
            (tile.rows, tile.columns, vector_size(width)),
        )


_backward_op = define("norm_backward", _backward, _allocate, tensors=5)
