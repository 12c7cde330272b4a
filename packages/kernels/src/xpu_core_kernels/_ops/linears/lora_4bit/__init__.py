"""LoRA over a 4-bit base: one layer, and a gated feed-forward block of such layers.

A weight is dequantized for the time of one product, and again in the backward pass. Each result is filled only after
autograd has saved what it needs, because activation checkpointing stops its second run there.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xpu_core_kernels._lib.layout import as_matrix
from xpu_core_kernels._lib.operator import direct_apply, is_plain, refuse_second_derivative
from xpu_core_kernels._ops.linears.linear_4bit import product_4bit
from xpu_core_kernels._ops.linears.lora import low_rank_terms
from xpu_core_kernels._ops.linears.lora_4bit.block import Block, Projections
from xpu_core_kernels._ops.linears.lora_4bit.products import Group, Linear, copy_parameters
from xpu_core_kernels._ops.linears.weights import Weight4bit


def is_mergeable(x: Tensor, layer: Linear) -> bool:
    """Whether the adapters are a plain change of the weight, and nothing needs to see PyTorch's operators."""
    for down, up, _, dropout in layer.adapters:
        if dropout or not is_plain(x, down, up):
            return False
    return bool(layer.adapters) and x.numel() > 0


def lora_linear_4bit(x: Tensor, layer: Linear) -> Tensor:
    """The layer's output, in its `dtype`."""
    weight, bias, adapters, dtype = layer
    assert isinstance(weight, Weight4bit)
    x, bias = x.to(dtype), None if bias is None else bias.to(dtype)
    if not is_mergeable(x, layer):
        y = product_4bit(as_matrix(x), bias, weight)
        if adapters:
            low, ups = low_rank_terms(as_matrix(x), adapters)
            y = y.addmm_(low, ups.t()) if is_plain() else y.addmm(low, ups.t())  # A dispatch mode may keep y.
        return y.view(*x.shape[:-1], weight.height)
    group = Group([Linear(weight, bias, adapters, dtype)], x)
    with torch.no_grad():
        factors = copy_parameters(group.parameters, x, dtype)
    y = _linear(group, factors, x, bias, *group.parameters)
    with torch.no_grad():
        group.forward(factors, as_matrix(x), as_matrix(y))
    return y  # type: ignore[no-any-return]


class _Lora4bit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Group, factors: Tensor, x: Tensor, bias: Tensor | None, *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(x, factors)
        ctx.group = group
        return x.new_empty((*x.shape[:-1], *group.heights))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("A fused LoRA layer")
        (x, factors), (_, _, want_x, want_bias, *_), dy = ctx.saved_tensors, ctx.needs_input_grad, as_matrix(dy)
        dx, gradients = ctx.group.backward(factors, [dy], as_matrix(x), want_x)
        return None, None, dx.view(x.shape) if want_x else None, dy.sum(0) if want_bias else None, *gradients


def feed_forward_4bit(x: Tensor, layers: Sequence[Linear], activation: str) -> Tensor:
    """`down(activation(gate(x)) * up(x))`. The layers fit a `Block`, are mergeable, and have one dtype and no bias."""
    x, block, has_backward = x.to(layers[0].dtype), Block.of(layers, activation, x), torch.is_grad_enabled()
    with torch.no_grad():
        rows, factors = as_matrix(x), copy_parameters(block.parameters, x, x.dtype)
        projections = block.begin(factors, rows, has_backward)
    y: Tensor = _feed_forward(block, projections, factors, x, *block.parameters)
    with torch.no_grad():
        block.finish(factors, rows, projections, as_matrix(y))
    return y


class _FeedForward4bit(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, block: Block, projections: Projections, factors: Tensor, x: Tensor, *parameters: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x, factors, *projections)
        ctx.block = block
        return x.new_empty((*x.shape[:-1], *block.last.heights))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("A gated MLP")
        (x, factors, *projections), block, want_x = ctx.saved_tensors, ctx.block, ctx.needs_input_grad[3]
        dx, gradients = block.backward(factors, as_matrix(dy), as_matrix(x), projections, want_x)
        return None, None, None, dx.view(x.shape) if want_x else None, *gradients


_linear, _feed_forward = direct_apply(_Lora4bit), direct_apply(_FeedForward4bit)
