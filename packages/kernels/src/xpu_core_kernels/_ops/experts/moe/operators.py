"""The three operators behind `moe`, and their gradients.

The two projections are separate nodes of the graph so that the only large tensor that is saved, the first one's result,
is freed before the largest gradient is allocated.
"""

from typing import Any

import torch
from torch import Tensor

from xpu_core_kernels._lib.operator import define
from xpu_core_kernels._ops.experts.moe import gate, matmul, routing

_Pair = tuple[Tensor, Tensor]
_Triple = tuple[Tensor, Tensor, Tensor]


def _wanted(ctx: Any, gradients: tuple[Tensor, ...]) -> tuple[Tensor | None, ...]:
    """An operator cannot return None, so it gives an empty tensor for a gradient that was not asked for."""
    return tuple(each if needed else None for each, needed in zip(gradients, ctx.needs_input_grad, strict=False))


def _allocate_up(x: Tensor, gate_up: Tensor, rows: Tensor, bounds: Tensor) -> Tensor:
    return gate_up.new_empty((rows.numel(), gate_up.shape[1]))


def _up(x: Tensor, gate_up: Tensor, rows: Tensor, bounds: Tensor) -> Tensor:
    return matmul.grouped(routing.spread(x, rows, bounds, gate_up.dtype), gate_up.mT, bounds)


def _allocate_up_gradients(
    dprojected: Tensor, x: Tensor, gate_up: Tensor, rows: Tensor, bounds: Tensor, want_x: bool, want_gate_up: bool
) -> _Pair:
    return x.new_empty(x.shape if want_x else 0), matmul.empty_gradient(gate_up) if want_gate_up else x.new_empty(0)


def _up_gradients(
    dprojected: Tensor, x: Tensor, gate_up: Tensor, rows: Tensor, bounds: Tensor, want_x: bool, want_gate_up: bool
) -> _Pair:
    dx, dgate_up = x.new_empty(0), x.new_empty(0)
    if want_gate_up:
        dgate_up = matmul.weight_gradient(dprojected, routing.spread(x, rows, bounds, gate_up.dtype), bounds, gate_up)
    if want_x:
        dx = routing.combine(matmul.grouped(dprojected, gate_up, bounds), None, rows, bounds, x.dtype)
    return dx, dgate_up


def _save_up(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _up_backward(ctx: Any, dprojected: Tensor) -> tuple[Tensor | None, ...]:
    return _wanted(ctx, _up_gradients_op(dprojected, *ctx.saved_tensors, *ctx.needs_input_grad[:2]))


def _allocate_down(
    projected: Tensor, down: Tensor, weights: Tensor, rows: Tensor, bounds: Tensor, activation: str, dtype: torch.dtype
) -> Tensor:
    return down.new_empty((rows.shape[0], down.shape[1]), dtype=dtype)


def _down(
    projected: Tensor, down: Tensor, weights: Tensor, rows: Tensor, bounds: Tensor, activation: str, dtype: torch.dtype
) -> Tensor:
    answers = matmul.grouped(gate.forward(projected, bounds, activation), down.mT, bounds)
    return routing.combine(answers, weights, rows, bounds, dtype)


def _allocate_down_gradients(
    dy: Tensor,
    projected: Tensor,
    down: Tensor,
    weights: Tensor,
    rows: Tensor,
    bounds: Tensor,
    activation: str,
    want_projected: bool,
    want_down: bool,
    want_weights: bool,
) -> _Triple:
    return (
        projected.new_empty(projected.shape if want_projected else 0),
        matmul.empty_gradient(down) if want_down else down.new_empty(0),
        weights.new_empty(weights.shape if want_weights else 0),
    )


def _down_gradients(
    dy: Tensor,
    projected: Tensor,
    down: Tensor,
    weights: Tensor,
    rows: Tensor,
    bounds: Tensor,
    activation: str,
    want_projected: bool,
    want_down: bool,
    want_weights: bool,
) -> _Triple:
    dprojected = projected.new_empty(projected.shape if want_projected else 0)
    dweights = weights.new_empty(weights.shape if want_weights else 0)
    danswers = routing.spread(dy, rows, bounds, down.dtype)
    dproduct = matmul.grouped(danswers, down, bounds) if want_projected or want_weights else None
    product = None
    if want_down:
        product = down.new_empty((rows.numel(), down.shape[2])) if dproduct is None else dproduct
    outputs = dprojected if want_projected else None, dweights if want_weights else None, product
    gate.backward(dproduct, projected, weights, rows, bounds, activation, *outputs)
    ddown = down.new_empty(0) if product is None else matmul.weight_gradient(danswers, product, bounds, down)
    return dprojected, ddown, dweights


def _save_down(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.activation = inputs[5]


def _down_backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    inputs = (*ctx.saved_tensors, ctx.activation, *ctx.needs_input_grad[:3])
    return _wanted(ctx, _down_gradients_op(dy, *inputs))


route = define("moe_route", routing.sort, routing.allocate, 1)
_up_gradients_op = define("moe_up_backward", _up_gradients, _allocate_up_gradients, 5)
_down_gradients_op = define("moe_down_backward", _down_gradients, _allocate_down_gradients, 6)
project_up = define("moe_up", _up, _allocate_up, 4, _save_up, _up_backward)
project_down = define("moe_down", _down, _allocate_down, 5, _save_down, _down_backward)
