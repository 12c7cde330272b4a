"""GEGLU and SwiGLU."""

from typing import Any

import torch
from torch import Tensor

from .._checks import check_float, common_shape, promoted
from .._device import device_of
from .._layout import as_rows, ceil_div, empty_dense, vector_size
from .._operator import define
from .._triton.glu import glu_backward, glu_forward

_NARROWEST_ROW = 128
"""Narrower strided rows would leave most of each program idle, so they are copied together instead."""


def geglu(a: Tensor, b: Tensor) -> Tensor:
    """`torch.nn.functional.gelu(a, approximate="tanh") * b`."""
    return _glu("geglu", a, b, True)


def swiglu(a: Tensor, b: Tensor) -> Tensor:
    """`torch.nn.functional.silu(a) * b`."""
    return _glu("swiglu", a, b, False)


def _glu(op: str, a: Tensor, b: Tensor, gelu: bool) -> Tensor:
    check_float(op, "a", a)
    check_float(op, "b", b, a)
    dtype = promoted(a, b)
    if a.shape != b.shape:
        shape = common_shape(op, "a and b", a.shape, b.shape)
        a, b = a.expand(shape), b.expand(shape)
    return _glu_op(a, b, gelu, dtype)


def _launch(kernel: Any, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...], gelu: bool) -> None:
    first = inputs[0]
    elements = first.numel()
    if not elements:
        return
    # Dense inputs are one long row. The last dimension still sets the vector size, so that row counts cause no build.
    sizes = last = first.shape[-1] if first.dim() else 1
    width, strides = elements, [0] * len(inputs)
    for tensor in inputs:
        if not tensor.is_contiguous():
            width = last if last >= _NARROWEST_ROW else elements
            inputs, spacings = zip(*[as_rows(each, width) for each in inputs], strict=True)
            if width == last:
                strides = list(spacings)
                for stride in strides:
                    sizes |= stride
            break
    device = device_of(first)
    tile = device.tile("glu", 1 << 30, first.itemsize)
    blocks = ceil_div(width, tile.columns)
    device.launch(
        kernel,
        elements // width * blocks,
        tile.warps,
        inputs + outputs,
        (width, blocks, *strides),
        (gelu, tile.columns, vector_size(sizes)),
    )


def _allocate(a: Tensor, b: Tensor, gelu: bool, dtype: torch.dtype) -> Tensor:
    return empty_dense(a, dtype)


def _forward(a: Tensor, b: Tensor, gelu: bool, dtype: torch.dtype) -> Tensor:
    y = empty_dense(a, dtype)
    _launch(glu_forward, (a, b), (y,), gelu)
    return y


def _allocate_gradients(dy: Tensor, a: Tensor, b: Tensor, gelu: bool) -> tuple[Tensor, Tensor]:
    return empty_dense(a, a.dtype), empty_dense(b, b.dtype)


def _gradients(dy: Tensor, a: Tensor, b: Tensor, gelu: bool) -> tuple[Tensor, Tensor]:
    outputs = _allocate_gradients(dy, a, b, gelu)
    _launch(glu_backward, (dy, a, b), outputs, gelu)
    return outputs


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], inputs[1])
    ctx.gelu = inputs[2]


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
    a, b = ctx.saved_tensors
    return _gradients_op(dy, a, b, ctx.gelu)


_gradients_op = define("glu_backward", _gradients, _allocate_gradients, 3)
_glu_op = define("glu", _forward, _allocate, 2, _save, _backward)
