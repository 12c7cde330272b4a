"""LoRA over a 4-bit base: one layer, and a gated feed-forward block of such layers.

A weight is dequantized for the time of one product, and again in the backward pass. Each result is filled only after
autograd has saved what it needs, because activation checkpointing stops its second run there.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xpu_core_kernels._lib.layout import as_matrix, ceil_div
from xpu_core_kernels._lib.operator import direct_apply, is_plain, refuse_second_derivative, saved_tensor_hooks
from xpu_core_kernels._ops.activations.glu import launch as glu
from xpu_core_kernels._ops.linears.linear_4bit import product_4bit
from xpu_core_kernels._ops.linears.lora import Adapter, as_one, low_rank_terms
from xpu_core_kernels._ops.linears.lora_4bit.products import (
    Factors,
    adapter_gradients,
    factors_of,
    with_adapter,
    with_factors,
)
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
    dense = with_adapter(weight, down, up, scale, dtype)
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
        dx = with_factors(ctx.weight, factors).backward(dy).view(x.shape) if want_x else None
        ddown, dup = adapter_gradients(dy, as_matrix(x), factors, ctx.scale) if want_down or want_up else (None, None)
        return dx, dy.sum(0) if want_bias else None, ddown, dup, None, None, None


class _Block(NamedTuple):
    weights: list[Weight4bit]
    scales: list[float]
    unit: glu.Unit


def feed_forward_4bit(x: Tensor, layers: Sequence[Layer4bit], activation: str) -> Tensor:
    """`down(activation(gate(x)) * up(x))`, which does not save the gated product.

    `layers` are gate, up and down, or only two if the halves of the first one's output are both factors. All are
    mergeable, have one dtype, and have no bias.
    """
    dtype, adapters = layers[0].dtype, [as_one(layer.adapters) for layer in layers]
    block = _Block([layer.weight for layer in layers], [adapter.scale for adapter in adapters], glu.Unit(activation))
    x, parameters = x.to(dtype), [each for adapter in adapters for each in adapter[:2]]
    rows, projections, factors = as_matrix(x.detach()), [], []
    if len(rows) > 2 * CHUNK_TOKENS and (saved_tensor_hooks() or not torch.is_grad_enabled()):
        # Such hooks are a checkpoint's, which would compute the projections again. We do so chunk by chunk instead.
        factors = [factors_of(down, up, scale, dtype) for down, up, scale, _ in adapters]
        y: Tensor = _feed_forward(block, (None, None), factors, x, *parameters)
        for x_chunk, y_chunk in _chunks(rows, as_matrix(y.detach())):
            product = glu.forward(*_projections(block, factors, x_chunk), dtype, block.unit)
            with_factors(block.weights[-1], factors[-1]).forward(product, None, y_chunk)
        return y
    for layer, (down, up, scale, _) in zip(layers, adapters, strict=True):
        dense = with_adapter(layer.weight, down, up, scale, dtype)
        factors.append(dense.factors)
        if len(factors) < len(layers):
            projections.append(dense.forward(rows))
            del dense  # Only one matrix exists at a time.
    a, b = projections[0], projections[1] if projections[1:] else None
    result: Tensor = _feed_forward(block, (a, b), factors, x, *parameters)
    dense.forward(glu.forward(a, b, dtype, block.unit), None, as_matrix(result.detach()))
    return result


def _projections(block: _Block, factors: list[Factors], x: Tensor) -> tuple[Tensor, Tensor | None]:
    a, *b = (with_factors(*layer).forward(x) for layer in zip(block.weights[:-1], factors, strict=False))
    return a, b[0] if b else None


def _chunks(*matrices: Tensor | None) -> Iterator[list[Any]]:
    """The same rows of each matrix, in chunks of about equal size. The first matrix is not None."""
    height = len(matrices[0])  # type: ignore[arg-type]
    step = 128 * ceil_div(height, 128 * ceil_div(height, CHUNK_TOKENS))
    for start in range(0, height, step):
        yield [None if each is None else each[start : start + step] for each in matrices]


class _FeedForward4bit(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, block: _Block, projections: tuple[Any, Any], factors: list[Factors], x: Tensor, *parameters: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x, *projections, *(each for pair in factors for each in pair))
        ctx.block = block
        return x.new_empty((*x.shape[:-1], block.weights[-1].height))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("A gated MLP")
        x, a, b, *flat = ctx.saved_tensors
        factors = [Factors(down, up) for down, up in zip(flat[::2], flat[1::2], strict=True)]
        dx = x.new_empty(x.shape) if ctx.needs_input_grad[3] else None
        matrices = as_matrix(dy), as_matrix(x), a, b, None if dx is None else as_matrix(dx)
        if len(matrices[0]) <= CHUNK_TOKENS:
            return None, None, None, dx, *_block_gradients(ctx.block, factors, *matrices)
        totals = [torch.zeros_like(each, dtype=torch.float32) for each in flat]
        for chunk in _chunks(*matrices):
            for total, part in zip(totals, _block_gradients(ctx.block, factors, *chunk), strict=True):
                total.add_(part)
        return None, None, None, dx, *totals


def _block_gradients(
    block: _Block, factors: list[Factors], dy: Tensor, x: Tensor, a: Tensor | None, b: Tensor | None, dx: Tensor | None
) -> list[Tensor]:
    """Fill `dx`, and return the gradients of each layer's `down` and `up`."""
    weights, scales, unit = block
    if a is None:
        a, b = _projections(block, factors, x)
    dproduct, product = with_factors(weights[-1], factors[-1]).backward(dy), glu.empty_product(a, b, a.dtype)
    dprojections = glu.gradients(dproduct, a, b, product, unit)
    last = adapter_gradients(dy, product, factors[-1], scales[-1])
    del dproduct, product, a, b
    gradients: list[Tensor] = []
    for index, dprojection in enumerate(dprojections[: len(weights) - 1]):
        gradients += adapter_gradients(dprojection, x, factors[index], scales[index])
        if dx is not None:
            with_factors(weights[index], factors[index]).backward(dprojection, dx, adds=index > 0)
    return [*gradients, *last]


_linear, _feed_forward = direct_apply(_Lora4bit), direct_apply(_FeedForward4bit)
