"""LayerNorm."""

from typing import Any

import torch
from torch import Tensor

from .. import _autocast
from .._checks import check_float, check_vector, last_size, number
from .._layout import empty_dense
from .._operator import define
from . import norm_launch


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """`torch.nn.functional.layer_norm(x, x.shape[-1:], weight, bias, eps)`."""
    check_float("layer_norm", "x", x)
    width = last_size("layer_norm", "x", x)
    check_vector("layer_norm", "weight", weight, width, x)
    check_vector("layer_norm", "bias", bias, width, x)
    dtype = torch.float32 if _autocast.widens(x) else x.dtype
    return _layer_norm_op(x, weight, bias, number("layer_norm", "eps", eps), dtype)


def _allocate(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    width = x.shape[-1]
    return empty_dense(x, dtype), x.new_empty(2 * x.numel() // width if width else 0, dtype=torch.float32)


def _forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    y, moments = _allocate(x, weight, bias, eps, dtype)
    norm_launch.forward(x, None, weight, bias, y, None, moments, eps, 0.0, False)
    return y, moments


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, _, _ = inputs
    ctx.save_for_backward(x, weight, output[1])
    ctx.bias_dtype = None if bias is None else bias.dtype


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, moments = ctx.saved_tensors
    dweight_dtype = weight.dtype if ctx.needs_input_grad[1] else None
    dbias_dtype = ctx.bias_dtype if ctx.needs_input_grad[2] else None
    return norm_launch.gradients(dy, x, weight, None, moments, 0.0, 0.0, dweight_dtype, dbias_dtype)


_layer_norm_op = define("layer_norm", _forward, _allocate, 3, _save, _backward, first_only=True)
