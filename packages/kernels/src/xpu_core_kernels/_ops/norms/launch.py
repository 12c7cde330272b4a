"""The launches behind `rms_norm`, `fused_add_rms_norm` and `layer_norm`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from xpu_core_kernels._lib.device import device_of
from xpu_core_kernels._lib.layout import as_rows, bulk_width, ceil_div, dense, empty, empty_dense, padded_width
from xpu_core_kernels._lib.operator import define, is_plain
from xpu_core_kernels._lib.shortcuts import with_shortcuts
from xpu_core_kernels._lib.tiles import Budget, CudaLimits, IntelLimits, Registers, Tiling
from xpu_core_kernels._ops.norms.kernels import column_sums, norm_backward, norm_forward, norm_row_sums
from xpu_core_kernels._ops.norms.planning import aligned_parameter, row_shares


def _backward_on_cuda(
    gpu: CudaLimits, ragged_blocks: int, wide_blocks: int, widest: Budget, registers: Registers
) -> list[Budget]:
    """A lane holds a sum or two for each of its elements, so few warps fit a core, and they load ahead.

    `registers` is what a lane has left while it holds up to five blocks.
    """
    if gpu.access == 1:
        whole = [*gpu.short_rows(4), gpu.blocks(10, 4, 16, warps_per_core=24)]
        return [*whole, Budget(16, 4, 4, warps_per_core=16)]
    if gpu.ragged:
        one_warp = gpu.blocks(ragged_blocks, 1, 1, min_columns=8 * gpu.access)
        narrow = [one_warp, gpu.blocks(4, 1, 4, min_columns=64 * gpu.access)]
    else:
        narrow = [gpu.blocks(4, 4, 4, min_columns=4 * gpu.access, max_columns=16 * gpu.access)]
    whole = [budget._replace(registers=registers) for budget in (*gpu.short_rows(4), *narrow, gpu.blocks(5, 1, 8))]
    whole.append(gpu.blocks(wide_blocks, 1, 8))
    whole.append((gpu.blocks(7, 1, 16) if gpu.access == 4 else widest)._replace(registers=Registers.SHORT))
    ahead: dict[str, Any] = {"prefetch_bytes": gpu.room, "warps_per_core": 8}
    cut = Budget(16, 4, 4, **ahead)
    return [
        *(budget._replace(max_stages=min(budget.max_stages, 3), **ahead) for budget in whole),
        cut._replace(warps_per_core=16, max_stages=3) if gpu.ragged else cut,
    ]


def _backward_on_intel(gpu: IntelLimits) -> Budget:
    return gpu.single_rows(4 if gpu.has_costly_ends else 2, 64)


_NORM_FORWARD = Tiling(
    cuda=lambda gpu: [
        *gpu.rows(),
        gpu.widest_rows(1),
        Budget(16, 32, 32) if gpu.ragged else Budget(16, 16, 16, prefetch_bytes=gpu.room),
    ],
    intel=lambda gpu: gpu.whole_rows(),
)
_LAYER_NORM_FORWARD = Tiling(
    cuda=_NORM_FORWARD.cuda, intel=lambda gpu: gpu.single_rows(2, 64) if gpu.has_costly_ends else gpu.whole_rows()
)
_RMS_NORM_BACKWARD = Tiling(
    cuda=lambda gpu: _backward_on_cuda(gpu, 4, 8, gpu.blocks(5, 1, 16), Registers.ENOUGH),
    intel=_backward_on_intel,
    narrowest_cut_on_cuda=128,
)
_LAYER_NORM_BACKWARD = Tiling(
    cuda=lambda gpu: _backward_on_cuda(gpu, 3, 6, gpu.blocks(8, 1, 8), Registers.SPARE),
    intel=_backward_on_intel,
    narrowest_cut_on_cuda=256,
)
_NORM_ROW_SUMS = Tiling(
    cuda=lambda gpu: [Budget(16, 8, 8, prefetch_bytes=gpu.room)], intel=lambda gpu: gpu.single_rows(2, 8)
)
_COLUMN_SUMS = Tiling(cuda=lambda gpu: [Budget(16, 8, 8)], intel=lambda gpu: gpu.stacked_rows(2), cpu=Budget(8, 1, 1))
_SUM_COLUMNS = 16
"""Columns per program of `column_sums`: few, so that a narrow weight still spreads over many cores. Rows that
are cut into blocks leave a wide and flat matrix, of which a program takes more."""


@with_shortcuts(tensors=7)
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
    elements = x.numel()
    if not elements:
        return
    device, width = device_of(x), x.shape[-1]
    x, x_stride = as_rows(x, width)
    residual, residual_stride = (None, width) if residual is None else as_rows(residual, width)
    tiling = _NORM_FORWARD if moments is None else _LAYER_NORM_FORWARD
    height, programs, tile, ends, constants = device.grid(
        tiling, elements, width, x.itemsize, x_stride, residual_stride
    )
    device.launch(
        norm_forward,
        programs,
        tile,
        (x, residual, aligned_parameter(weight, ends), aligned_parameter(bias, ends), y, total, moments),
        (height, width, x_stride, residual_stride, eps, offset),
        (round_first, *constants),
    )


class Backward(NamedTuple):
    """The options of a backward pass."""

    eps: float
    offset: float
    dweight_dtype: torch.dtype | None
    """None if that gradient is not wanted."""
    dbias_dtype: torch.dtype | None


def gradients(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    dsum: Tensor | None,
    moments: Tensor | None,
    options: Backward,
    in_place: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of x (with `dsum` added), weight and bias."""
    _, _, dweight_dtype, dbias_dtype = options
    if in_place and is_plain(dy, x, weight, dsum) and dy.is_contiguous() and dy.dtype == x.dtype:
        dx, dweight, dbias = outputs = dy, _vector(x, dweight_dtype), _vector(x, dbias_dtype)
        _fill(dy, x, weight, dsum, moments, options, outputs)
        torch.autograd.graph.increment_version(dy)
    else:
        dx, dweight, dbias = _backward_op(dy, x, weight, dsum, moments, options)
    return dx, None if dweight_dtype is None else dweight, None if dbias_dtype is None else dbias


def _vector(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Room for a parameter's gradient. An operator cannot return None, so an unwanted one is empty."""
    return empty(x, [0 if dtype is None else x.shape[-1]], dtype)


def _allocate(
    dy: Tensor, x: Tensor, weight: Tensor | None, dsum: Tensor | None, moments: Tensor | None, options: Backward
) -> tuple[Tensor, Tensor, Tensor]:
    return empty_dense(x, x.dtype), _vector(x, options.dweight_dtype), _vector(x, options.dbias_dtype)


def _backward(
    dy: Tensor, x: Tensor, weight: Tensor | None, dsum: Tensor | None, moments: Tensor | None, options: Backward
) -> tuple[Tensor, Tensor, Tensor]:
    outputs = _allocate(dy, x, weight, dsum, moments, options)
    _fill(dy, x, weight, dsum, moments, options, outputs)
    return outputs


def _fill(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    dsum: Tensor | None,
    moments: Tensor | None,
    options: Backward,
    outputs: tuple[Tensor, Tensor, Tensor],
) -> None:
    (dx, dweight, dbias), (eps, offset, _, _) = outputs, options
    if not x.numel():
        dweight.zero_()
        dbias.zero_()
        return
    width = x.shape[-1]
    height = x.numel() // width
    device = device_of(x)
    item_bytes = max(each.itemsize for each in (dy, x, weight, dsum) if each is not None)
    dy, dy_stride = as_rows(dy, width)
    x, x_stride = as_rows(x, width)
    dsum, dsum_stride = (None, width) if dsum is None else as_rows(dsum, width)
    tiling = _RMS_NORM_BACKWARD if moments is None else _LAYER_NORM_BACKWARD
    vector, ends = device.access(tiling, width, dy_stride, x_stride, dsum_stride)
    tile = device.tile(tiling, width, item_bytes, vector, ends)
    weight, moments = aligned_parameter(weight, ends), dense(moments)

    sums = None
    if not tile.whole_rows:
        sums = empty(x, (height, 2), torch.float32)
        scan = device.tile(_NORM_ROW_SUMS, width, item_bytes, vector, ends)
        device.launch(
            norm_row_sums,
            ceil_div(height, scan.rows),
            scan,
            (dy, x, weight, moments, sums),
            (height, width, dy_stride, x_stride, offset),
            (scan.rows, scan.columns, scan.stages, vector, ends),
        )

    blocks = ceil_div(bulk_width(width, ends), tile.columns * tile.blocks)
    shares = row_shares(device, tile, height, blocks, ends, torch.float32 in (dweight.dtype, dbias.dtype))
    partials = [
        empty(x, (shares, padded_width(width)), torch.float32) if out.numel() else None for out in (dweight, dbias)
    ]
    reload, widen_once = tile.registers is Registers.SHORT and dsum is None, tile.registers is Registers.SPARE
    device.launch(
        norm_backward,
        shares * blocks,
        tile,
        (dy, x, weight, dsum, moments, sums, dx, *partials),
        (height, width, dy_stride, x_stride, dsum_stride, shares, eps, offset),
        (tile.rows, tile.columns, tile.blocks, tile.stages, reload, widen_once, vector, ends),
    )
    pairs = [(partial, out) for partial, out in zip(partials, (dweight, dbias), strict=True) if partial is not None]
    if pairs:
        tile = device.tile(_COLUMN_SUMS, _SUM_COLUMNS * (1 if tile.whole_rows else 16), torch.float32.itemsize)
        device.launch(
            column_sums,
            len(pairs) * ceil_div(width, tile.columns),
            tile,
            (*pairs[0], *(pairs[1] if len(pairs) > 1 else (None, None))),
            (shares, width),
            (tile.rows, tile.columns),
        )


_backward_op = with_shortcuts(tensors=5)(define("norm_backward", _backward, _allocate))
