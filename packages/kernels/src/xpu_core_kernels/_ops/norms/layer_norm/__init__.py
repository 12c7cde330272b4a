"""LayerNorm."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from xpu_core_kernels._lib import autocast
from xpu_core_kernels._lib.checks import check_float, check_vector, last_size, number
from xpu_core_kernels._lib.errors import InputError
from xpu_core_kernels._lib.layout import empty, empty_dense
from xpu_core_kernels._lib.operator import define
from xpu_core_kernels._lib.public import formula_of, public
from xpu_core_kernels._lib.sharding import has_dtensor, on_shards
from xpu_core_kernels._lib.shortcuts import with_shortcuts
from xpu_core_kernels._ops.norms import launch


@public
def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """`torch.nn.functional.layer_norm(x, x.shape[-1:], weight, bias, eps)`."""
    return _layer_norm(x, weight, bias, eps)


@with_shortcuts(tensors=3)
def _layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    if has_dtensor(x, weight, bias):
        return on_shards("layer_norm", partial(layer_norm, eps=eps), ".", (x, "."), (weight, "."), (bias, "."))
    check_float("layer_norm", "x", x)
    width = last_size("layer_norm", "x", x)
    check_vector("layer_norm", "weight", weight, width, x)
    check_vector("layer_norm", "bias", bias, width, x)
    dtype = torch.float32 if autocast.widens(x) else x.dtype
    return _layer_norm_op(x, weight, bias, number("layer_norm", "eps", eps), dtype)


@public
class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm`, computed by `layer_norm`."""

    def forward(self, input: Tensor) -> Tensor:
        dimensions = len(self.normalized_shape)
        if input.shape[-dimensions:] != self.normalized_shape:
            raise InputError(
                f"LayerNorm: the input has shape {tuple(input.shape)}; pass one that ends in {self.normalized_shape}."
            )
        if dimensions == 1:
            return layer_norm(input, self.weight, self.bias, self.eps)
        weight, bias = (None if each is None else each.flatten() for each in (self.weight, self.bias))
        return layer_norm(input.flatten(-dimensions), weight, bias, self.eps).view(input.shape)


@formula_of("layer_norm")
def _layer_norm_formula(x: Tensor, weight: Tensor | None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], weight, bias, eps)


def _allocate(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    width = x.shape[-1]
    return empty_dense(x, dtype), empty(x, [2 * x.numel() // width if width else 0], torch.float32)


def _forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    y, moments = _allocate(x, weight, bias, eps, dtype)
    launch.forward(x, None, weight, bias, y, None, moments, eps, 0.0, False)
    return y, moments


def _save(
    ctx: Any,
    output: tuple[Tensor, Tensor],
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    dtype: torch.dtype,
) -> None:
    _, moments = output
    ctx.save_for_backward(x, weight, moments)
    ctx.bias_dtype = None if bias is None else bias.dtype


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, moments = ctx.saved_tensors
    dweight_dtype = weight.dtype if ctx.needs_input_grad[1] else None
    dbias_dtype = ctx.bias_dtype if ctx.needs_input_grad[2] else None
    return launch.gradients(dy, x, weight, None, moments, launch.Backward(0.0, 0.0, dweight_dtype, dbias_dtype))


_layer_norm_op = define("layer_norm", _forward, _allocate, _save, _backward, first_only=True)
