"""RMSNorm over groups, with a gate."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from xpu_core_kernels._lib.checks import check_float, check_vector, common_shape, last_size, number
from xpu_core_kernels._lib.errors import InputError, InputTypeError
from xpu_core_kernels._lib.layout import empty_dense
from xpu_core_kernels._lib.operator import define
from xpu_core_kernels._lib.public import formula_of, public
from xpu_core_kernels._lib.sharding import has_dtensor, on_shards
from xpu_core_kernels._lib.shortcuts import with_shortcuts
from xpu_core_kernels._ops.norms.gated import launch
from xpu_core_kernels._ops.norms.gated.launch import Options


@public
def gated_rms_norm(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Tensor:
    """`rms(x) * weight * silu(gate)`, where `rms(x)` is `x * rsqrt(mean(x**2) + eps)`.

    It is computed in float32, and rounded once to the dtype of `x`.

    Args:
        x: Any shape with at least one dimension.
        gate: Broadcasts against `x`. None leaves it out.
        weight: One entry per column, or None for no scaling.
        eps: Added to the mean square.
        group_size: The mean is over each run of this many columns. By default it is over all of them.
        norm_before_gate: If false, the result is `rms(x * silu(gate)) * weight`, as in Mamba2.
    """
    return _gated_rms_norm(x, gate, weight, eps, group_size, norm_before_gate)


@with_shortcuts(tensors=3)
def _gated_rms_norm(
    x: Tensor, gate: Tensor | None, weight: Tensor | None, eps: float, group_size: int | None, norm_before_gate: bool
) -> Tensor:
    op = "gated_rms_norm"
    if has_dtensor(x, gate, weight):
        local = partial(gated_rms_norm, eps=eps, group_size=group_size, norm_before_gate=norm_before_gate)
        return on_shards(op, local, ".", (x, "."), (gate, "."), (weight, "."))
    check_float(op, "x", x)
    if gate is not None:
        check_float(op, "gate", gate, x)
        if gate.shape != x.shape:
            shape = common_shape(op, "x and gate", x.shape, gate.shape)
            x, gate = x.expand(shape), gate.expand(shape)
    width = last_size(op, "x", x)
    check_vector(op, "weight", weight, width, x)
    if group_size is None:
        group_size = width
    elif not isinstance(group_size, (int, torch.SymInt)):
        raise InputTypeError(f"{op}: group_size is a {type(group_size).__name__}; pass an int or None.")
    elif group_size < 1 or width % group_size:
        raise InputError(f"{op}: group_size is {group_size}; pass a divisor of the last dimension, {width}.")
    return _gated_op(x, gate, weight, Options(number(op, "eps", eps), group_size, bool(norm_before_gate)))


@formula_of("gated_rms_norm")
def _gated_rms_norm_formula(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Tensor:
    y = x.to(torch.promote_types(x.dtype, torch.float32))
    if gate is not None:
        y, gate = torch.broadcast_tensors(y, functional.silu(gate.to(y.dtype)))
    if gate is not None and not norm_before_gate:
        y = y * gate
    groups = y.unsqueeze(-2) if group_size is None else y.unflatten(-1, (y.shape[-1] // group_size, group_size))
    y = (groups * torch.rsqrt(groups.pow(2).mean(-1, keepdim=True) + eps)).flatten(-2)
    if weight is not None:
        y = y * weight
    if gate is not None and norm_before_gate:
        y = y * gate
    return y.to(x.dtype)


def _allocate(x: Tensor, gate: Tensor | None, weight: Tensor | None, options: Options) -> Tensor:
    return empty_dense(x, x.dtype)


def _allocate_gradients(
    dy: Tensor, x: Tensor, gate: Tensor | None, weight: Tensor | None, options: Options, want_weight: bool
) -> tuple[Tensor, Tensor, Tensor]:
    return launch.empty_gradients(x, gate, weight, want_weight)


def _save(ctx: Any, y: Tensor, x: Tensor, gate: Tensor | None, weight: Tensor | None, options: Options) -> None:
    ctx.save_for_backward(x, gate, weight)
    ctx.options = options


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, gate, weight = ctx.saved_tensors
    want_weight = weight is not None and ctx.needs_input_grad[2]
    dx, dgate, dweight = _gradients_op(dy, x, gate, weight, ctx.options, want_weight)
    return dx, None if gate is None else dgate, dweight if want_weight else None


_gradients_op = define("gated_rms_norm_backward", launch.gradients, _allocate_gradients)
_gated_op = define("gated_rms_norm", launch.forward, _allocate, _save, _backward)
