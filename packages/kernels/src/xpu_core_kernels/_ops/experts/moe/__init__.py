"""The gated experts of a mixture."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from xpu_core_kernels._lib import autocast
from xpu_core_kernels._lib.activations import ACTIVATIONS, check_activation
from xpu_core_kernels._lib.checks import INTEGERS, check_float, check_tensor
from xpu_core_kernels._lib.errors import InputError, InputTypeError
from xpu_core_kernels._lib.operator import needs_gradient
from xpu_core_kernels._lib.public import formula_of, public
from xpu_core_kernels._lib.sharding import has_dtensor, on_shards
from xpu_core_kernels._ops.experts.moe import operators
from xpu_core_kernels._ops.experts.moe.routing import Order


@public
def moe(
    x: Tensor, gate_up: Tensor, down: Tensor, experts: Tensor, weights: Tensor, *, activation: str = "silu"
) -> Tensor:
    """For each token, the weighted sum of its experts' `down @ (activation(gate @ x) * (up @ x))`, in the dtype of `x`.

    Args:
        x: (tokens, hidden).
        gate_up: (E, 2 * inner, hidden), with the gate's rows first.
        down: (E, hidden, inner).
        experts: (tokens, k) integers. An id of E adds nothing. Any other id out of range makes that token's result NaN.
        weights: (tokens, k).
        activation: `silu`, `gelu` or `gelu_tanh`.
    """
    _check(x, gate_up, down, experts, weights, activation)
    if has_dtensor(x, gate_up, down, experts, weights):
        inputs = (x, "."), (gate_up, "..."), (down, "..."), (experts, "."), (weights, ".")
        return on_shards("moe", partial(moe, activation=activation), ".", *inputs)
    if autocast.is_on(x):
        gate_up, down = autocast.operand(gate_up), autocast.operand(down)
    elif not x.dtype == gate_up.dtype == down.dtype:
        raise InputTypeError(
            f"moe: x, gate_up and down are {x.dtype}, {gate_up.dtype} and {down.dtype}; "
            "convert them to one dtype, or use autocast."
        )
    if not needs_gradient(x, gate_up, down, weights):
        return operators.infer(x, gate_up, down, experts, weights, activation)
    order = Order(*operators.route(experts, gate_up.shape[0]))
    projected = operators.project_up(x, gate_up, order)
    return operators.project_down(projected, down, weights, order, activation, x.dtype)


@formula_of("moe")
def _formula(
    x: Tensor, gate_up: Tensor, down: Tensor, experts: Tensor, weights: Tensor, *, activation: str = "silu"
) -> Tensor:
    total = torch.zeros_like(x)
    for expert, (first, second) in enumerate(zip(gate_up, down, strict=True)):
        tokens, choices = (experts == expert).nonzero(as_tuple=True)
        gate, up = functional.linear(x[tokens], first).tensor_split(2, dim=1)
        answers = functional.linear(ACTIVATIONS[activation].formula(gate) * up, second)
        total = total.index_add(0, tokens, (answers * weights[tokens, choices].unsqueeze(1)).to(x.dtype))
    return total


def _check(x: Tensor, gate_up: Tensor, down: Tensor, experts: Tensor, weights: Tensor, activation: str) -> None:
    check_float("moe", "x", x)
    check_float("moe", "gate_up", gate_up, x)
    check_float("moe", "down", down, x)
    check_float("moe", "weights", weights, x)
    check_tensor("moe", "experts", experts, x)
    if experts.dtype not in INTEGERS:
        raise InputTypeError(f"moe: experts is {experts.dtype}; pass the experts' ids as int64 or int32.")
    check_activation("moe", activation)
    if x.dim() != 2:
        raise InputError(f"moe: x has shape {tuple(x.shape)}; reshape it to (tokens, hidden).")
    tokens, hidden = x.shape
    if down.dim() != 3 or down.shape[1] != hidden or gate_up.shape != (down.shape[0], 2 * down.shape[2], hidden):
        raise InputError(
            f"moe: gate_up and down have shapes {tuple(gate_up.shape)} and {tuple(down.shape)}; "
            f"pass (experts, 2 * inner, {hidden}) and (experts, {hidden}, inner). Transposed views will do."
        )
    if experts.dim() != 2 or experts.shape[0] != tokens or weights.shape != experts.shape:
        raise InputError(
            f"moe: experts and weights have shapes {tuple(experts.shape)} and {tuple(weights.shape)}; "
            f"pass both as ({tokens}, k)."
        )
