"""The operators behind `rms_norm` and `fused_add_rms_norm`, and their gradients."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from xpu_core_kernels._lib.layout import empty_dense
from xpu_core_kernels._lib.operator import define
from xpu_core_kernels._ops.norms import launch

_Pair = tuple[Tensor, Tensor]


class Options(NamedTuple):
    eps: float
    offset: float
    round_first: bool
    """Round the normalised row to the input's dtype before the weight is applied."""
    dtype: torch.dtype
    """The result's."""
    in_place: bool


def _allocate(x: Tensor, weight: Tensor | None, options: Options) -> Tensor:
    return empty_dense(x, options.dtype)


def _forward(x: Tensor, weight: Tensor | None, options: Options) -> Tensor:
    eps, offset, round_first, dtype, _ = options
    y = empty_dense(x, dtype)
    launch.forward(x, None, weight, None, y, None, None, eps, offset, round_first)
    return y


def _save(ctx: Any, y: Tensor, x: Tensor, weight: Tensor | None, options: Options) -> None:
    ctx.save_for_backward(x, weight)
    ctx.options = options


def _gradients(ctx: Any, dy: Tensor, dsum: Tensor | None, want_weight: bool) -> tuple[Tensor, Tensor | None]:
    (x, weight), options = ctx.saved_tensors, ctx.options
    backward = launch.Backward(options.eps, options.offset, weight.dtype if want_weight else None, None)
    dx, dweight, _ = launch.gradients(dy, x, weight, dsum, None, backward, options.in_place)
    return dx, dweight


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    _, want_weight, *_ = ctx.needs_input_grad
    return _gradients(ctx, dy, None, want_weight)


def _allocate_with_sum(
    x: Tensor, residual: Tensor, weight: Tensor | None, sum_dtype: torch.dtype, options: Options
) -> _Pair:
    return empty_dense(x, options.dtype), empty_dense(x, sum_dtype)


def _forward_with_sum(
    x: Tensor, residual: Tensor, weight: Tensor | None, sum_dtype: torch.dtype, options: Options
) -> _Pair:
    eps, offset, round_first, dtype, _ = options
    y, total = empty_dense(x, dtype), empty_dense(x, sum_dtype)
    launch.forward(x, residual, weight, None, y, total, None, eps, offset, round_first)
    return y, total


def _save_with_sum(
    ctx: Any,
    output: _Pair,
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    sum_dtype: torch.dtype,
    options: Options,
) -> None:
    y, total = output
    _save(ctx, y, total, weight, options)
    ctx.set_materialize_grads(False)
    if not (x.requires_grad or residual.requires_grad):
        ctx.mark_non_differentiable(total)


def _backward_with_sum(ctx: Any, dy: Tensor | None, dsum: Tensor | None) -> tuple[Tensor | None, ...]:
    if dy is None:
        return dsum, dsum
    _, _, want_weight, *_ = ctx.needs_input_grad
    dx, dweight = _gradients(ctx, dy, dsum, want_weight)
    return dx, dx, dweight


normalise = define("rms_norm", _forward, _allocate, _save, _backward)
add_and_normalise = define(
    "fused_add_rms_norm", _forward_with_sum, _allocate_with_sum, _save_with_sum, _backward_with_sum
)
