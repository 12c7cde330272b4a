"""LoRA over a 4-bit base: one layer, and a gated feed-forward block of such layers.

A weight is dequantized for the time of one product, and again in the backward pass. Each result is filled only after
autograd has saved what it needs, because activation checkpointing stops its second run there.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xpu_core_kernels._lib.layout import as_matrix, ceil_div
from xpu_core_kernels._lib.operator import direct_apply, is_plain, refuse_second_derivative
from xpu_core_kernels._ops.activations.glu import launch as glu
from xpu_core_kernels._ops.linears.linear_4bit import product_4bit
from xpu_core_kernels._ops.linears.lora import Adapter, as_one, low_rank_terms
from xpu_core_kernels._ops.linears.lora.products import Factors, adapter_gradients, for_forward, input_gradient
from xpu_core_kernels._ops.linears.weights import Weight4bit

CHUNK_TOKENS = 4096
"""The block's backward pass takes at most so many at a time. That many still hide the cost of dequantizing."""


class Layer4bit(NamedTuple):
    weight: Weight4bit
    bias: Tensor | None
    adapters: Sequence[Adapter]
    dtype: torch.dtype
    """Of its products."""


def is_mergeable(x: Tensor, layer: Layer4bit) -> bool:
    """Whether the adapters are a plain change of the weight, and nothing needs to see PyTorch's operators."""
    for down, up, _, dropout in layer.adapters:
        if dropout or not is_plain(x, down, up):
            return False
    return bool(layer.adapters) and x.numel() > 0


def lora_linear_4bit(x: Tensor, layer: Layer4bit) -> Tensor:
    """The layer's output, in its `dtype`."""
    weight, bias, adapters, dtype = layer
    x, bias = x.to(dtype), None if bias is None else bias.to(dtype)
    if not is_mergeable(x, layer):
        y = product_4bit(as_matrix(x), bias, weight)
        if adapters:
            low, ups = low_rank_terms(as_matrix(x), adapters)
            y = y.addmm_(low, ups.t()) if is_plain() else y.addmm(low, ups.t())  # A dispatch mode may keep y.
        return y.view(*x.shape[:-1], weight.height)
    down, up, scale, _ = as_one(adapters)
    dense = for_forward(weight, down, up, scale, dtype)
    y = _linear(x, bias, down, up, weight, dense.factors, scale)
    with torch.no_grad():
        dense.forward(as_matrix(x), bias, as_matrix(y))
    return y  # type: ignore[no-any-return]


class _Lora4bit(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        down: Tensor,
        up: Tensor,
        weight: Weight4bit,
        factors: Factors,
        scale: float,
    ) -> Tensor:
        ctx.save_for_backward(x, *factors)
        ctx.weight, ctx.scale = weight, scale
        return x.new_empty((*x.shape[:-1], weight.height))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("A fused LoRA layer")
        x, down, up = ctx.saved_tensors
        (want_x, want_bias, want_down, want_up, *_), dy, factors = (
            ctx.needs_input_grad,
            as_matrix(dy),
            Factors(down, up),
        )
        dx = input_gradient(dy, ctx.weight, factors).view(x.shape) if want_x else None
        ddown, dup = adapter_gradients(dy, as_matrix(x), factors, ctx.scale) if want_down or want_up else (None, None)
        return dx, dy.sum(0) if want_bias else None, ddown, dup, None, None, None


def feed_forward_4bit(x: Tensor, layers: Sequence[Layer4bit], activation: str) -> Tensor:
    """`down(activation(gate(x)) * up(x))`, which does not save the gated product.

    `layers` are gate, up and down, or only two if the halves of the first one's output are both factors. All are
    mergeable, have one dtype, and have no bias.
    """
    dtype, adapters = layers[0].dtype, [as_one(layer.adapters) for layer in layers]
    x, unit, projections, factors = x.to(dtype), glu.Unit(activation), [], []
    with torch.no_grad():
        for layer, (down, up, scale, _) in zip(layers, adapters, strict=True):
            dense = None  # Only one matrix exists at a time.
            dense = for_forward(layer.weight, down, up, scale, dtype)
            factors += dense.factors
            if layer is not layers[-1]:
                projections.append(dense.forward(as_matrix(x)))
    a, b = (*projections, None)[:2]
    block = _Block([layer.weight for layer in layers], [adapter.scale for adapter in adapters], unit)
    y = _feed_forward(block, (a, b, *factors), x, *(each for adapter in adapters for each in adapter[:2]))
    with torch.no_grad():
        assert dense
        dense.forward(glu.forward(a, b, dtype, unit), None, as_matrix(y))
    return y  # type: ignore[no-any-return]


class _Block(NamedTuple):
    weights: list[Weight4bit]
    scales: list[float]
    unit: glu.Unit


class _FeedForward4bit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: _Block, saved: tuple[Tensor, ...], x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(x, *saved)
        ctx.block = block
        return x.new_empty((*x.shape[:-1], block.weights[-1].height))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("A gated MLP")
        x, a, b, *flat = ctx.saved_tensors
        factors = [Factors(down, up) for down, up in zip(flat[::2], flat[1::2], strict=True)]
        dx = x.new_empty(x.shape) if ctx.needs_input_grad[2] else None
        matrices = as_matrix(dy), as_matrix(x), a, b, None if dx is None else as_matrix(dx)
        if len(a) <= CHUNK_TOKENS:
            return None, None, dx, *_block_gradients(ctx.block, factors, *matrices)
        step = 128 * ceil_div(len(a), 128 * ceil_div(len(a), CHUNK_TOKENS))
        totals = [torch.zeros_like(each, dtype=torch.float32) for each in flat]
        for start in range(0, len(a), step):
            rows: list[Any] = [None if each is None else each[start : start + step] for each in matrices]
            for total, part in zip(totals, _block_gradients(ctx.block, factors, *rows), strict=True):
                total.add_(part)
        return None, None, dx, *totals


def _block_gradients(
    block: _Block, factors: list[Factors], dy: Tensor, x: Tensor, a: Tensor, b: Tensor | None, dx: Tensor | None
) -> list[Tensor]:
    """Fill `dx`, and return the gradients of each layer's `down` and `up`."""
    weights, scales, unit = block
    dproduct, product = input_gradient(dy, weights[-1], factors[-1]), glu.empty_product(a, b, a.dtype)
    dprojections = glu.gradients(dproduct, a, b, product, unit)
    last = adapter_gradients(dy, product, factors[-1], scales[-1])
    del dproduct, product
    gradients: list[Tensor] = []
    for index, dprojection in enumerate(dprojections[: len(weights) - 1]):
        gradients += adapter_gradients(dprojection, x, factors[index], scales[index])
        if dx is not None:
            input_gradient(dprojection, weights[index], factors[index], dx, adds=index > 0)
    return [*gradients, *last]


_linear, _feed_forward = direct_apply(_Lora4bit), direct_apply(_FeedForward4bit)
