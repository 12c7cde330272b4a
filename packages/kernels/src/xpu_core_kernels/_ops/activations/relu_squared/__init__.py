"""Squared ReLU."""

from typing import Any

import torch
from torch import Tensor

from xpu_core_kernels._lib import autocast
from xpu_core_kernels._lib.checks import check_float
from xpu_core_kernels._lib.device import device_of
from xpu_core_kernels._lib.layout import ceil_div, dense, empty_dense
from xpu_core_kernels._lib.operator import define
from xpu_core_kernels._lib.public import formula_of, public
from xpu_core_kernels._lib.sharding import has_dtensor, on_shards
from xpu_core_kernels._lib.shortcuts import with_shortcuts
from xpu_core_kernels._lib.tiles import LONG_ROW, Budget, Tiling
from xpu_core_kernels._ops.activations.relu_squared.kernels import relu_squared_map

_MAP = Tiling(cuda=lambda gpu: [Budget(8, 8, 8)], intel=lambda gpu: gpu.stacked_rows(1))


@public
def relu_squared(x: Tensor) -> Tensor:
    """`torch.relu(x).square()`."""
    return _relu_squared(x)


@with_shortcuts(tensors=1)
def _relu_squared(x: Tensor) -> Tensor:
    if has_dtensor(x):
        return on_shards("relu_squared", relu_squared, "", (x, ""))
    check_float("relu_squared", "x", x)
    return _relu_squared_op(x, torch.float32 if autocast.widens(x) else x.dtype)


@formula_of("relu_squared")
def _relu_squared_formula(x: Tensor) -> Tensor:
    return torch.relu(x).square()


def _map(x: Tensor, dy: Tensor | None, out: Tensor) -> Tensor:
    if elements := x.numel():
        device = device_of(x)
        tile = device.tile(_MAP, LONG_ROW, x.itemsize)
        tensors = (x.contiguous(), dense(dy), out)
        device.launch(relu_squared_map, ceil_div(elements, tile.columns), tile, tensors, (elements,), (tile.columns,))
    return out


def _forward(x: Tensor, dtype: torch.dtype) -> Tensor:
    return _map(x, None, empty_dense(x, dtype))


def _allocate_gradient(dy: Tensor, x: Tensor) -> Tensor:
    return empty_dense(x, x.dtype)


def _gradient(dy: Tensor, x: Tensor) -> Tensor:
    return _map(x, dy, _allocate_gradient(dy, x))


def _save(ctx: Any, y: Tensor, x: Tensor, dtype: torch.dtype) -> None:
    ctx.save_for_backward(x)


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor]:
    return (_gradient_op(dy, *ctx.saved_tensors),)


_gradient_op = with_shortcuts(tensors=2)(define("relu_squared_backward", _gradient, _allocate_gradient))
_relu_squared_op = define("relu_squared", _forward, empty_dense, _save, _backward)
