"""The launches behind the gated units. Where `b` is None, the halves of the last dimension of `a` are both factors."""

from typing import Any, NamedTuple

from torch import Tensor, dtype

from xpu_core_kernels._lib.activations import ACTIVATIONS
from xpu_core_kernels._lib.device import device_of
from xpu_core_kernels._lib.layout import access, as_rows, bulk_width, ceil_div, empty, empty_dense, row_width
from xpu_core_kernels._lib.shortcuts import with_shortcuts
from xpu_core_kernels._lib.tiles import LONG_ROW, Budget, Tiling
from xpu_core_kernels._ops.activations.glu.kernels import glu_backward, glu_forward

_GLU = Tiling(cuda=lambda gpu: [Budget(8, 8, 8)], intel=lambda gpu: gpu.stacked_rows(2))


class Unit(NamedTuple):
    """Which gated unit to compute. The last three are the options of `swiglu`."""

    activation: str
    limit: float | None = None
    alpha: float = 1.0
    offset: float = 0.0


def empty_product(a: Tensor, b: Tensor | None, result_type: dtype) -> Tensor:
    if b is None:
        return empty(a, (*a.shape[:-1], a.shape[-1] // 2), result_type)
    return empty_dense(a, result_type)


def empty_gradients(a: Tensor, b: Tensor | None) -> tuple[Tensor, Tensor]:
    """An operator cannot return None, so without `b` its gradient is an empty tensor."""
    return empty_dense(a, a.dtype), empty(a, [0], a.dtype) if b is None else empty_dense(b, b.dtype)


@with_shortcuts(tensors=2)
def forward(a: Tensor, b: Tensor | None, result_type: dtype, unit: Unit) -> Tensor:
    y = empty_product(a, b, result_type)
    if y.numel():
        factors = _halves(a) if b is None else (a, b)
        _launch(glu_forward, factors, (y,), (), unit)
    return y


@with_shortcuts(tensors=4)
def gradients(dy: Tensor, a: Tensor, b: Tensor | None, y: Tensor | None, unit: Unit) -> tuple[Tensor, Tensor]:
    """The gradients of `a` and `b`. A contiguous `y` is filled with the forward pass's result."""
    da, db = empty_gradients(a, b)
    if da.numel():
        factors, outputs = (_halves(a), _halves(da)) if b is None else ((a, b), (da, db))
        _launch(glu_backward, (dy, *factors), (*outputs, y), (row_width(da),), unit)
    return da, db


def _halves(packed: Tensor) -> tuple[Tensor, ...]:
    width = packed.shape[-1]
    return as_rows(packed, width)[0].view(-1, width).chunk(2, 1)


def _is_dense(x: Tensor, width: int) -> bool:
    """Whether `x` is contiguous. One row of a wider matrix does not count, so that it builds as several rows do."""
    return x.is_contiguous() and (x.numel() > width or x.dim() < 2 or x.stride(-2) == width)


def _as_pairs(a: Tensor, b: Tensor, width: int) -> Tensor | None:
    """`a` as a matrix, if it has the even columns of aligned rows and `b` the odd ones."""
    if width % 8 or a.stride(-1) != 2 or a.stride() != b.stride() or a.dtype != b.dtype:
        return None
    if b.data_ptr() != a.data_ptr() + a.itemsize or b.storage_offset() != a.storage_offset() + 1:
        return None
    pairs, stride = as_rows(a.as_strided((*a.shape[:-1], 2 * width), (*a.stride()[:-1], 1)), 2 * width)
    return None if stride % 8 else pairs.view(-1, 2 * width)


def _launch(
    kernel: Any,
    inputs: tuple[Tensor, ...],
    outputs: tuple[Tensor | None, ...],
    out_strides: tuple[int, ...],
    unit: Unit,
) -> None:
    """The last two inputs are the factors."""
    first, (activation, limit, alpha, offset) = inputs[0], unit
    elements, width, pairs = first.numel(), row_width(first), None
    for tensor in inputs:
        if not _is_dense(tensor, width):
            pairs = _as_pairs(inputs[-2], inputs[-1], width)
            rows = [as_rows(each, width) for each in (inputs if pairs is None else inputs[:-2])]
            rows += [] if pairs is None else [(pairs, pairs.stride(0))] * 2
            inputs, strides = zip(*rows, strict=True)
            vector, ends = access(width, width, *strides, *out_strides)
            covered = width
            # Pairs without gaps are one long row too, which leaves no lane idle at the end of each row.
            if pairs is not None and strides[-1] == 2 * width and {*strides[:-2], *out_strides} <= {width}:
                width, covered = elements, LONG_ROW
            break
    else:
        # Dense inputs are one long row. The last dimension still decides on ends, so that row counts cause no build.
        width, covered, strides, vector, ends = elements, LONG_ROW, (0,) * len(inputs), 8, width % 8 != 0
    device, height = device_of(first), elements // width
    tile = device.tile(_GLU, covered, first.itemsize, vector, ends)
    blocks = ceil_div(bulk_width(width, ends), tile.columns)
    device.launch(
        kernel,
        ceil_div(height, tile.rows) * blocks,
        tile,
        (*inputs, *outputs),
        (height, width, blocks, *strides, *out_strides, limit or 0.0, alpha, offset),
        (ACTIVATIONS[activation].code, limit is not None, pairs is not None, tile.rows, tile.columns, vector, ends),
    )
