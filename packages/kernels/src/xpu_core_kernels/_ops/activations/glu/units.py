"""The gated units as functions and as operators."""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from xpu_core_kernels._lib.checks import check_float, common_shape, last_size, number, promoted
from xpu_core_kernels._lib.errors import InputError
from xpu_core_kernels._lib.operator import define
from xpu_core_kernels._lib.public import formula_of, public
from xpu_core_kernels._lib.sharding import has_dtensor, on_shards
from xpu_core_kernels._lib.shortcuts import with_shortcuts
from xpu_core_kernels._ops.activations.glu import launch
from xpu_core_kernels._ops.activations.glu.launch import Unit


@public
def geglu(a: Tensor, b: Tensor | None = None, *, approximate: Literal["tanh", "none"] = "tanh") -> Tensor:
    """`torch.nn.functional.gelu(a, approximate=approximate) * b`.

    Without `b`, the two are the first and the second half of the last dimension of `a`.
    """
    return _geglu(a, b, approximate)


@with_shortcuts(tensors=2)
def _geglu(a: Tensor, b: Tensor | None, approximate: str) -> Tensor:
    if approximate not in ("tanh", "none"):
        raise InputError(f'geglu: approximate is {approximate!r}; pass "tanh" or "none".')
    return _glu("geglu", a, b, Unit("gelu_tanh" if approximate == "tanh" else "gelu"))


@public
def swiglu(
    a: Tensor, b: Tensor | None = None, *, limit: float | None = None, alpha: float = 1.0, offset: float = 0.0
) -> Tensor:
    """`a * sigmoid(alpha * a) * (b + offset)`, which by default is `torch.nn.functional.silu(a) * b`.

    Args:
        a: The gate. Without `b`, the two are the first and the second half of its last dimension.
        b: Broadcasts against `a`.
        limit: First clamps `a` to at most this, and `b` to at most this in magnitude, as gpt-oss does.
        alpha: Scales the argument of the sigmoid.
        offset: Added to `b`.
    """
    return _swiglu(a, b, limit, alpha, offset)


@with_shortcuts(tensors=2)
def _swiglu(a: Tensor, b: Tensor | None, limit: float | None, alpha: float, offset: float) -> Tensor:
    if limit is not None:
        limit = number("swiglu", "limit", limit)
        if not limit >= 0:
            raise InputError(f"swiglu: limit is {limit}; pass a number that is not negative, or None.")
    return _glu(
        "swiglu", a, b, Unit("silu", limit, number("swiglu", "alpha", alpha), number("swiglu", "offset", offset))
    )


@formula_of("geglu")
def _geglu_formula(a: Tensor, b: Tensor | None = None, *, approximate: str = "tanh") -> Tensor:
    if b is None:
        a, b = a.chunk(2, -1)
    return functional.gelu(a, approximate=approximate) * b


@formula_of("swiglu")
def _swiglu_formula(
    a: Tensor, b: Tensor | None = None, *, limit: float | None = None, alpha: float = 1.0, offset: float = 0.0
) -> Tensor:
    if b is None:
        a, b = a.chunk(2, -1)
    if limit is not None:
        a, b = a.clamp(max=limit), b.clamp(-limit, limit)
    return (functional.silu(a) if alpha == 1 else a * torch.sigmoid(alpha * a)) * (b + offset if offset else b)


def _glu(op: str, a: Tensor, b: Tensor | None, unit: Unit) -> Tensor:
    if has_dtensor(a, b):
        last = "." if b is None else ""
        return on_shards(op, lambda a, b: _glu(op, a, b, unit), last, (a, last), (b, last))
    check_float(op, "a", a)
    if b is None:
        if last_size(op, "a", a) % 2:
            raise InputError(f"{op}: a has shape {tuple(a.shape)}; pass b too, or an even last dimension to halve.")
        return _glu_op(a, None, a.dtype, unit)
    check_float(op, "b", b, a)
    dtype = promoted(a, b)
    if a.shape != b.shape:
        shape = common_shape(op, "a and b", a.shape, b.shape)
        a, b = a.expand(shape), b.expand(shape)
    return _glu_op(a, b, dtype, unit)


def _allocate(a: Tensor, b: Tensor | None, dtype: torch.dtype, unit: Unit) -> Tensor:
    return launch.empty_product(a, b, dtype)


def _allocate_gradients(dy: Tensor, a: Tensor, b: Tensor | None, unit: Unit) -> tuple[Tensor, Tensor]:
    return launch.empty_gradients(a, b)


def _gradients(dy: Tensor, a: Tensor, b: Tensor | None, unit: Unit) -> tuple[Tensor, Tensor]:
    return launch.gradients(dy, a, b, None, unit)


def _save(ctx: Any, y: Tensor, a: Tensor, b: Tensor | None, dtype: torch.dtype, unit: Unit) -> None:
    ctx.save_for_backward(a, b)
    ctx.unit = unit


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor | None]:
    a, b = ctx.saved_tensors
    da, db = _gradients_op(dy, a, b, ctx.unit)
    return da, None if b is None else db


_gradients_op = define("glu_backward", _gradients, _allocate_gradients)
_glu_op = define("glu", launch.forward, _allocate, _save, _backward)
