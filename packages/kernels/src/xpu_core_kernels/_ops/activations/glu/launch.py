"""The launches behind the gated units."""

from typing import Any

from torch import Tensor, dtype

from xpu_core_kernels._lib.device import device_of
from xpu_core_kernels._lib.layout import access, as_rows, bulk_width, ceil_div, empty_dense, row_width
from xpu_core_kernels._lib.tiles import Budget, Tiling
from xpu_core_kernels._ops.activations.glu.kernels import glu_backward, glu_forward

_GLU = Tiling(cuda=lambda gpu: [Budget(8, 8, 8)], intel=lambda gpu: gpu.stacked_rows(2))
_NARROWEST_ROW = 128
"""Narrower strided rows would leave most of each program idle, so they are copied together instead."""


def forward(a: Tensor, b: Tensor, gelu: bool, result_type: dtype) -> Tensor:
    y = empty_dense(a, result_type)
    _launch(glu_forward, (a, b), (y,), gelu)
    return y


def gradients(dy: Tensor, a: Tensor, b: Tensor, gelu: bool, y: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Those of `a` and `b`. A contiguous `y` is filled with the forward pass's result."""
    da, db = empty_dense(a, a.dtype), empty_dense(b, b.dtype)
    _launch(glu_backward, (dy, a, b), (da, db, y), gelu)
    return da, db


def _launch(kernel: Any, inputs: tuple[Tensor, ...], outputs: tuple[Tensor | None, ...], gelu: bool) -> None:
    first = inputs[0]
    elements = first.numel()
    if not elements:
        return
    # Dense inputs are one long row. The last dimension still decides on ends, so that row counts cause no build.
    last = row_width(first)
    width, strides, vector, ends = elements, [0] * len(inputs), 8, last % 8 != 0
    for tensor in inputs:
        if not tensor.is_contiguous():
            width = last if last >= _NARROWEST_ROW else elements
            inputs, spacings = zip(*[as_rows(each, width) for each in inputs], strict=True)
            if last >= _NARROWEST_ROW:
                strides = list(spacings)
                vector, ends = access(width, width, *strides)
            break
    device = device_of(first)
    tile = device.tile(_GLU, 1 << 30, first.itemsize, vector)
    blocks = ceil_div(bulk_width(width, ends), tile.columns)
    constants = (gelu, tile.columns, vector, ends)
    device.launch(kernel, elements // width * blocks, tile, (*inputs, *outputs), (width, blocks, *strides), constants)
