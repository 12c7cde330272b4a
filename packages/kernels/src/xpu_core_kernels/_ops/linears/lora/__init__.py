"""A linear layer with low-rank adapters. An adapter's term is what the layer's own matrix product accumulates onto.

Only the adapters' small matrices change dtype, unless that would narrow their range. All share the one saved input.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xpu_core_kernels._lib import autocast
from xpu_core_kernels._lib.layout import as_matrix
from xpu_core_kernels._lib.operator import is_plain, refuse_second_derivative


class Adapter(NamedTuple):
    """Adds `scale * linear(linear(dropout(x), down), up)`."""

    down: Tensor
    up: Tensor
    scale: float
    dropout: float


def lora_linear(x: Tensor, weight: Tensor, bias: Tensor | None, adapters: Sequence[Adapter]) -> Tensor:
    if any(needs_own_dtype(weight.dtype, adapter.down) for adapter in adapters):
        return add_in_own_dtypes(torch.nn.functional.linear(x, weight, bias), x, adapters)
    x, weight, bias = autocast.operands(x, weight, bias)
    rows, up = as_matrix(x), _ups(adapters, x.dtype)
    if any(adapter.dropout for adapter in adapters):
        y = _accumulated(rows, weight, bias, _low_rank(rows, adapters), up)
    else:
        down = _joined([adapter.down.to(x.dtype) for adapter in adapters], 0)
        y = _LoraLinear.apply(rows, weight, bias, down, up)  # type: ignore[no-untyped-call]
    return y.view(*x.shape[:-1], len(weight))


def needs_own_dtype(base: torch.dtype, down: Tensor) -> bool:
    """Whether the base's dtype cannot hold an adapter's products. Its small gradients underflow in float16.

    bfloat16 has the range of float32, and autocast narrows an adapter's products in any case.
    """
    is_narrowed = base == torch.float16 and down.dtype != torch.float16 and not autocast.is_on(down)
    return is_narrowed or down.dtype == torch.float64


def add_in_own_dtypes(base: Tensor, x: Tensor, adapters: Sequence[Adapter]) -> Tensor:
    """The base layer's output plus the adapters' terms."""
    rows, y = as_matrix(x), as_matrix(base)
    for down, up, scale, p in adapters:
        low = _DroppedLinear.apply(rows, down, p)  # type: ignore[no-untyped-call]
        y = y + torch.nn.functional.linear(low * scale, up)
    return y.to(base.dtype).view(base.shape)


def with_low_rank(x: Tensor, adapters: Sequence[Adapter]) -> tuple[Tensor, Tensor]:
    """A wider input, and the columns to add to the weight, so that their product has the adapters' terms in it."""
    x = autocast.operand(x)
    low, ups = low_rank_terms(as_matrix(x), adapters)
    return torch.cat([x, low.view(*x.shape[:-1], low.shape[1])], -1), ups


def low_rank_terms(x: Tensor, adapters: Sequence[Adapter]) -> tuple[Tensor, Tensor]:
    """Two matrices whose `linear` is the sum of the adapters' terms."""
    return _low_rank(x, adapters), _ups(adapters, x.dtype)


def as_one(adapters: Sequence[Adapter]) -> Adapter:
    """The sum of adapters without dropout, as one of a higher rank."""
    if len(adapters) == 1:
        return adapters[0]
    return Adapter(torch.cat([each.down for each in adapters]), _ups(adapters, torch.float32), 1.0, 0.0)


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _ups(adapters: Sequence[Adapter], dtype: torch.dtype) -> Tensor:
    return _joined([(each.up if each.scale == 1 else each.up * each.scale).to(dtype) for each in adapters], 1)


def _low_rank(x: Tensor, adapters: Sequence[Adapter]) -> Tensor:
    downs = [(each.down.to(x.dtype), each.dropout) for each in adapters]
    return _joined([_DroppedLinear.apply(x, down, p) if p else x @ down.t() for down, p in downs], 1)  # type: ignore[no-untyped-call]


def _accumulated(x: Tensor, weight: Tensor, bias: Tensor | None, low: Tensor, up: Tensor) -> Tensor:
    term = torch.nn.functional.linear(low, up, bias)
    # PyTorch 2.11's Dynamo gives zero gradients for an autograd function whose result was made in place.
    # And a dispatch mode may keep `term`, as a selective checkpoint does.
    return term.addmm_(x, weight.t()) if is_plain() else term.addmm(x, weight.t())


class _LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor) -> Tensor:
        low = x @ down.t()
        ctx.save_for_backward(x, weight, down, up, low)
        return _accumulated(x, weight, bias, low, up)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("A fused LoRA layer")
        x, weight, down, up, low = ctx.saved_tensors
        want_x, want_weight, want_bias, want_down, want_up = ctx.needs_input_grad
        dlow = dy @ up
        return (
            (dlow @ down).addmm_(dy, weight) if want_x else None,
            dy.t() @ x if want_weight else None,
            dy.sum(0) if want_bias else None,
            dlow.t() @ x if want_down else None,
            dy.t() @ low if want_up else None,
        )


class _DroppedLinear(torch.autograd.Function):
    """In the dtype of `down`, after dropout. Saves the input as it came and the mask, and no copy of the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, down: Tensor, p: float) -> Tensor:
        dropped, mask = torch.native_dropout(x.to(down.dtype), p, True) if p else (x.to(down.dtype), None)
        ctx.save_for_backward(x, down, mask)
        ctx.scale = 1 / (1 - p) if p < 1 else 0.0
        return dropped @ down.t()

    @staticmethod
    def backward(ctx: Any, dlow: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("A fused LoRA layer")
        x, down, mask = ctx.saved_tensors
        (want_x, want_down, _), dlow = ctx.needs_input_grad, dlow * ctx.scale
        dx = ddown = None
        if want_x:
            dx = (dlow @ down if mask is None else (dlow @ down).mul_(mask)).to(x.dtype)
        if want_down:
            ddown = dlow.t() @ (x if mask is None else x * mask).to(down.dtype)
        return dx, ddown, None
