"""A linear layer with low-rank adapters. An adapter's term is what the layer's own matrix product accumulates onto.

Only the adapters' small matrices change dtype, and all adapters share the one saved input.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from xpu_core_kernels._lib import autocast
from xpu_core_kernels._lib.layout import as_matrix
from xpu_core_kernels._lib.operator import refuse_second_derivative


class Adapter(NamedTuple):
    """Adds `scale * linear(linear(dropout(x), down), up)`."""

    down: Tensor
    up: Tensor
    scale: float
    dropout: float


def lora_linear(x: Tensor, weight: Tensor, bias: Tensor | None, adapters: Sequence[Adapter]) -> Tensor:
    x, weight, bias = autocast.operands(x, weight, bias)
    rows, up = as_matrix(x), _ups(adapters, x.dtype)
    if any(adapter.dropout for adapter in adapters):
        y = _accumulated(rows, weight, bias, _low_rank(rows, adapters), up)
    else:
        down = _joined([adapter.down.to(x.dtype) for adapter in adapters], 0)
        y = _LoraLinear.apply(rows, weight, bias, down, up)  # type: ignore[no-untyped-call]
    return y.view(*x.shape[:-1], len(weight))


def as_one_linear(x: Tensor, weight: Tensor, adapters: Sequence[Adapter]) -> tuple[Tensor, Tensor]:
    """A wider input and weight, whose product has the adapters' terms in it."""
    x, weight, _ = autocast.operands(x, weight, None)
    low = _low_rank(as_matrix(x), adapters)
    return torch.cat([x, low.view(*x.shape[:-1], low.shape[1])], -1), torch.cat([weight, _ups(adapters, x.dtype)], 1)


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
    return term.addmm(x, weight.t()) if is_compiling() else term.addmm_(x, weight.t())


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
    """Saves the mask, and not the input with the mask applied."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, down: Tensor, p: float) -> Tensor:
        dropped, mask = torch.native_dropout(x, p, True)
        ctx.save_for_backward(x, down, mask)
        ctx.scale = 1 / (1 - p) if p < 1 else 0.0
        return dropped @ down.t()

    @staticmethod
    def backward(ctx: Any, dlow: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("A fused LoRA layer")
        x, down, mask = ctx.saved_tensors
        (want_x, want_down, _), dlow = ctx.needs_input_grad, dlow * ctx.scale
        return (dlow @ down).mul_(mask) if want_x else None, dlow.t() @ (x * mask) if want_down else None, None
