"""Softmax."""

from typing import Any

import torch
from torch import Tensor, nn

from xpu_core_kernels._lib import autocast
from xpu_core_kernels._lib.checks import check_float
from xpu_core_kernels._lib.device import device_of
from xpu_core_kernels._lib.layout import as_rows, empty_dense, row_width
from xpu_core_kernels._lib.operator import define
from xpu_core_kernels._lib.public import formula_of, public
from xpu_core_kernels._lib.sharding import has_dtensor, on_shards
from xpu_core_kernels._lib.shortcuts import with_shortcuts
from xpu_core_kernels._lib.tiles import Budget, Tiling
from xpu_core_kernels._ops.activations.softmax.kernels import softmax_backward, softmax_forward

_SOFTMAX_FORWARD = Tiling(
    cuda=lambda gpu: [*gpu.rows(), gpu.widest_rows(1), Budget(16, 16, 16, prefetch_bytes=gpu.room)],
    intel=lambda gpu: gpu.whole_rows(),
)
_SOFTMAX_BACKWARD = Tiling(
    cuda=lambda gpu: [*gpu.rows(), gpu.widest_rows(2), Budget(16, 32, 32)],
    intel=lambda gpu: gpu.whole_rows(),
)


@public
def softmax(x: Tensor) -> Tensor:
    """`torch.softmax(x, dim=-1)`."""
    return _softmax(x)


@with_shortcuts(tensors=1)
def _softmax(x: Tensor) -> Tensor:
    if has_dtensor(x):
        return on_shards("softmax", softmax, ".", (x, "."))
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
    if elements := x.numel():
        device, width = device_of(x), row_width(x)
        x, stride = as_rows(x, width)
        height, programs, tile, _, constants = device.grid(_SOFTMAX_FORWARD, elements, width, x.itemsize, stride)
        device.launch(softmax_forward, programs, tile, (x, y), (height, width, stride), constants)
    return y


def _allocate_gradient(dy: Tensor, y: Tensor, dtype: torch.dtype) -> Tensor:
    return empty_dense(y, dtype)


def _gradient(dy: Tensor, y: Tensor, dtype: torch.dtype) -> Tensor:
    dx = empty_dense(y, dtype)
    if elements := y.numel():
        device, width = device_of(y), row_width(y)
        dy, dy_stride = as_rows(dy, width)
        y, y_stride = as_rows(y, width)
        grid = device.grid(_SOFTMAX_BACKWARD, elements, width, y.itemsize, dy_stride, y_stride)
        scalars = (grid.height, width, dy_stride, y_stride)
        device.launch(softmax_backward, grid.programs, grid.tile, (dy, y, dx), scalars, grid.constants)
    return dx


def _save(ctx: Any, y: Tensor, x: Tensor, dtype: torch.dtype) -> None:
    ctx.save_for_backward(y)
    ctx.dtype = x.dtype


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor]:
    return (_gradient_op(dy, ctx.saved_tensors[0], ctx.dtype),)


_gradient_op = with_shortcuts(tensors=2)(define("softmax_backward", _gradient, _allocate_gradient))
_softmax_op = define("softmax", _forward, _allocate, _save, _backward)
