"""Softmax."""

from typing import Any

import torch
from torch import Tensor, nn

from xpu_core_kernels._lib import autocast
from xpu_core_kernels._lib.checks import check_float
from xpu_core_kernels._lib.device import device_of
from xpu_core_kernels._lib.layout import as_rows, empty_dense, vector_size
from xpu_core_kernels._lib.operator import define
from xpu_core_kernels._lib.public import formula_of, public
from xpu_core_kernels._lib.tiles import Budget, Tiling
from xpu_core_kernels._ops.activations.softmax.kernels import softmax_backward, softmax_forward

_SOFTMAX_FORWARD = Tiling(cuda=lambda room: Budget(32, 2, 16, max_lane_bytes=128), intel=lambda gpu: gpu.whole_rows())
_SOFTMAX_BACKWARD = Tiling(cuda=lambda room: Budget(16, 4, 16, max_lane_bytes=128), intel=lambda gpu: gpu.whole_rows())


@public
def softmax(x: Tensor) -> Tensor:
    """`torch.softmax(x, dim=-1)`."""
    check_float("softmax", "x", x)
    return _softmax_op(x, torch.float32 if autocast.widens(x) else x.dtype)


@public
class Softmax(nn.Module):
    """`softmax` over the last dimension."""

    def forward(self, x: Tensor) -> Tensor:
        return softmax(x)


@formula_of("softmax")
def _softmax_formula(x: Tensor) -> Tensor:
    return torch.softmax(x, -1)


def _allocate(x: Tensor, dtype: torch.dtype) -> Tensor:
    return empty_dense(x, dtype)


def _forward(x: Tensor, dtype: torch.dtype) -> Tensor:
    y = empty_dense(x, dtype)
    device = device_of(x)
    height, width, programs, warps, rows, columns, whole = device.grid(_SOFTMAX_FORWARD, x.shape, x.itemsize)
    if programs:
        x, stride = as_rows(x, width)
        constants = (rows, columns, whole, vector_size(width | stride))
        device.launch(softmax_forward, programs, warps, (x, y), (height, width, stride), constants)
    return y


def _allocate_gradient(dy: Tensor, y: Tensor, dtype: torch.dtype) -> Tensor:
    return empty_dense(y, dtype)


def _gradient(dy: Tensor, y: Tensor, dtype: torch.dtype) -> Tensor:
    dx = empty_dense(y, dtype)
    device = device_of(y)
    height, width, programs, warps, rows, columns, whole = device.grid(_SOFTMAX_BACKWARD, y.shape, y.itemsize)
    if programs:
        dy, dy_stride = as_rows(dy, width)
        y, y_stride = as_rows(y, width)
        constants = (rows, columns, whole, vector_size(width | dy_stride | y_stride))
        device.launch(softmax_backward, programs, warps, (dy, y, dx), (height, width, dy_stride, y_stride), constants)
    return dx


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(output)
    ctx.dtype = inputs[0].dtype


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor]:
    return (_gradient_op(dy, ctx.saved_tensors[0], ctx.dtype),)


_gradient_op = define("softmax_backward", _gradient, _allocate_gradient, 2)
_softmax_op = define("softmax", _forward, _allocate, 1, _save, _backward)
