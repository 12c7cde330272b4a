"""The operators behind `moe`: three with gradients for training, and one for inference.

The two projections are separate nodes of the graph so that the only large tensor that is saved, the first one's result,
is freed before the largest gradient is allocated.
"""

from typing import Any

import torch
from torch import Tensor

from xpu_core_kernels._lib import bundles
from xpu_core_kernels._lib.operator import define, only_wanted
from xpu_core_kernels._ops.experts.moe import few_tokens, gate, matmul, routing
from xpu_core_kernels._ops.experts.moe.routing import Order

_Pair = tuple[Tensor, Tensor]
_Triple = tuple[Tensor, Tensor, Tensor]


def _allocate_up(x: Tensor, gate_up: Tensor, order: Order) -> Tensor:
    return gate_up.new_empty((order.rows.numel(), gate_up.shape[1]))


def _up(x: Tensor, gate_up: Tensor, order: Order) -> Tensor:
    return matmul.grouped(routing.spread(x, order, gate_up.dtype), gate_up.mT, order.bounds)


def _allocate_up_gradients(
    dprojected: Tensor, x: Tensor, gate_up: Tensor, order: Order, want_x: bool, want_gate_up: bool
) -> _Pair:
    return x.new_empty(x.shape if want_x else 0), matmul.empty_gradient(gate_up) if want_gate_up else x.new_empty(0)


def _up_gradients(
    dprojected: Tensor, x: Tensor, gate_up: Tensor, order: Order, want_x: bool, want_gate_up: bool
) -> _Pair:
    dx, dgate_up = x.new_empty(0), x.new_empty(0)
    if want_gate_up:
        dgate_up = matmul.weight_gradient(dprojected, routing.spread(x, order, gate_up.dtype), order.bounds, gate_up)
    if want_x:
        dx = routing.combine(matmul.grouped(dprojected, gate_up, order.bounds), None, order, x.dtype)
    return dx, dgate_up


def _save_up(ctx: Any, projected: Tensor, x: Tensor, gate_up: Tensor, order: Order) -> None:
    bundles.save(ctx, x, gate_up, order)


def _up_backward(ctx: Any, dprojected: Tensor) -> tuple[Tensor | None, ...]:
    x, gate_up, order = bundles.saved(ctx)
    want_x, want_gate_up, *_ = ctx.needs_input_grad
    return only_wanted(ctx, _up_gradients_op(dprojected, x, gate_up, order, want_x, want_gate_up))


def _allocate_down(
    projected: Tensor, down: Tensor, weights: Tensor, order: Order, activation: str, dtype: torch.dtype
) -> Tensor:
    return down.new_empty((order.rows.shape[0], down.shape[1]), dtype=dtype)


def _down(
    projected: Tensor, down: Tensor, weights: Tensor, order: Order, activation: str, dtype: torch.dtype
) -> Tensor:
    answers = matmul.grouped(gate.forward(projected, order.bounds, activation), down.mT, order.bounds)
    return routing.combine(answers, weights, order, dtype)


def _allocate_down_gradients(
    dy: Tensor, projected: Tensor, down: Tensor, weights: Tensor, order: Order, activation: str, wanted: list[bool]
) -> _Triple:
    want_projected, want_down, want_weights = wanted
    return (
        projected.new_empty(projected.shape if want_projected else 0),
        matmul.empty_gradient(down) if want_down else down.new_empty(0),
        weights.new_empty(weights.shape if want_weights else 0),
    )


def _down_gradients(
    dy: Tensor, projected: Tensor, down: Tensor, weights: Tensor, order: Order, activation: str, wanted: list[bool]
) -> _Triple:
    want_projected, want_down, want_weights = wanted
    dprojected = projected.new_empty(projected.shape if want_projected else 0)
    dweights = weights.new_empty(weights.shape if want_weights else 0)
    danswers = routing.spread(dy, order, down.dtype)
    dproduct = matmul.grouped(danswers, down, order.bounds) if want_projected or want_weights else None
    product = None
    if want_down:
        product = down.new_empty((order.rows.numel(), down.shape[2])) if dproduct is None else dproduct
    outputs = dprojected if want_projected else None, dweights if want_weights else None, product
    gate.backward(dproduct, projected, weights, order, activation, *outputs)
    ddown = down.new_empty(0) if product is None else matmul.weight_gradient(danswers, product, order.bounds, down)
    return dprojected, ddown, dweights


def _save_down(
    ctx: Any,
    y: Tensor,
    projected: Tensor,
    down: Tensor,
    weights: Tensor,
    order: Order,
    activation: str,
    dtype: torch.dtype,
) -> None:
    bundles.save(ctx, projected, down, weights, order, activation)


def _down_backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    projected, down, weights, order, activation = bundles.saved(ctx)
    want_projected, want_down, want_weights, *_ = ctx.needs_input_grad
    wanted = [want_projected, want_down, want_weights]
    return only_wanted(ctx, _down_gradients_op(dy, projected, down, weights, order, activation, wanted))


def _allocate_result(x: Tensor, *rest: object) -> Tensor:
    return x.new_empty(x.shape)


def _infer(x: Tensor, gate_up: Tensor, down: Tensor, experts: Tensor, weights: Tensor, activation: str) -> Tensor:
    """The kernels are chosen inside the operator, so that a compiled graph serves every number of tokens."""
    if few_tokens.serves(gate_up, down, experts):
        return few_tokens.forward(x, gate_up, down, experts, weights, activation)
    order = Order(*routing.sort(experts, len(gate_up)))
    return _down(_up(x, gate_up, order), down, weights, order, activation, x.dtype)


infer = define("moe", _infer, _allocate_result)
route = define("moe_route", routing.sort, routing.allocate)
_up_gradients_op = define("moe_up_backward", _up_gradients, _allocate_up_gradients)
_down_gradients_op = define("moe_down_backward", _down_gradients, _allocate_down_gradients)
project_up = define("moe_up", _up, _allocate_up, _save_up, _up_backward)
project_down = define("moe_down", _down, _allocate_down, _save_down, _down_backward)
