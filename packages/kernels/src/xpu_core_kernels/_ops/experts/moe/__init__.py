"""The gated experts of a mixture."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from xpu_core_kernels._lib import autocast
from xpu_core_kernels._lib.checks import INTEGERS, check_float, check_tensor
from xpu_core_kernels._lib.errors import InputError, InputTypeError
from xpu_core_kernels._lib.public import formula_of, public
from xpu_core_kernels._lib.sharding import has_dtensor, on_shards
from xpu_core_kernels._ops.experts.moe import operators

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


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
    rows, bounds = operators.route(experts, gate_up.shape[0])
    projected = operators.project_up(x, gate_up, rows, bounds)
    return operators.project_down(projected, down, weights, rows, bounds, activation, x.dtype)


@formula_of("moe")
def _formula(
    x: Tensor, gate_up: Tensor, down: Tensor, experts: Tensor, weights: Tensor, *, activation: str = "silu"
) -> Tensor:
    total = torch.zeros_like(x)
    for expert, (first, second) in enumerate(zip(gate_up, down, strict=True)):
        tokens, choices = (experts == expert).nonzero(as_tuple=True)
        gate, up = functional.linear(x[tokens], first).tensor_split(2, dim=1)
        answers = functional.linear(_ACTIVATIONS[activation](gate) * up, second)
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
    if not isinstance(activation, str) or activation not in _ACTIVATIONS:
        raise InputError(f"moe: activation is {activation!r}; pass one of {', '.join(_ACTIVATIONS)}.")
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
