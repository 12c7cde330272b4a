"""A decoder layer with frozen weights and low-rank adapters, as one op before its attention and one after it.

On a short batch the host takes longer over a layer's modules and autograd nodes than the GPU over its kernels. These
ops launch the same kernels with little between them. They check nothing: the caller vouches for shapes and dtypes.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xpu_core_kernels._lib.layout import as_matrix, empty_dense
from xpu_core_kernels._lib.operator import direct_apply, refuse_second_derivative
from xpu_core_kernels._ops.embeddings.rope import launch as rope
from xpu_core_kernels._ops.linears.lora_4bit.block import Block, keeps_little
from xpu_core_kernels._ops.linears.lora_4bit.products import Group, copy_parameters
from xpu_core_kernels._ops.linears.spares import Cost, if_kept, spare
from xpu_core_kernels._ops.norms import launch as norms
from xpu_core_kernels._ops.norms.rms_norm import Norm


class Layer(NamedTuple):
    """`h = x + output(attention(projections(norm(x))))`, and then `h + block(norm(h))`."""

    projections: Group
    """Those of the queries, the keys and the values. The factors of the other groups follow its own."""
    output: Group
    block: Block
    norms: Sequence[Norm]
    """Those two. Two more, as in Gemma 3, are for the two terms before they are added."""
    head_size: int
    head_norms: Sequence[Norm]
    """For each head of the queries and of the keys, before they are rotated. It may be empty."""
    frozen: Sequence[Tensor]
    """The dense weights, which the backward pass reads though autograd has not saved them."""


def lora_layer(x: Tensor, cos: Tensor, sin: Tensor, layer: Layer, attend: Callable[..., Tensor]) -> Tensor:
    """The layer's output for a contiguous `x` of (batch, length, width).

    `attend` takes queries, keys and values of (batch, heads, length, size), and gives (batch, length, heads, size).
    """
    parameters = layer.projections.parameters + layer.output.parameters + layer.block.parameters
    with torch.no_grad():
        factors = copy_parameters(parameters, x, layer.output.dtype)
    return _after_attention(*_before_attention(x, cos, sin, layer, factors, attend), layer, factors)


def _before_attention(
    x: Tensor, cos: Tensor, sin: Tensor, layer: Layer, factors: Tensor, attend: Callable[..., Tensor]
) -> tuple[Tensor, Tensor]:
    """The attention's result, and `x` again. That way the residual's gradient is added in the norm's kernel."""
    group, heads = layer.projections, (*x.shape[:2], -1, layer.head_size)
    with torch.no_grad():
        residual = x.detach()
        normed = _normalise(layer.norms[0], as_matrix(residual), group.dtype)
        *raw, v = [each.view(heads) for each in group.forward(factors, normed)]
        q, k = map(_normalise, layer.head_norms, raw, (group.dtype,) * 2) if layer.head_norms else raw
        q, k = rope.rotate(q.transpose(1, 2), k.transpose(1, 2), cos, sin, rope.Rotation(q.dtype, k.dtype, False))
        outputs = q, k, v.transpose(1, 2), residual
    kept = None if keeps_little(normed, torch.is_grad_enabled()) else spare(normed, Cost.NORM)
    saved = x.detach(), kept, factors, cos, sin, *(raw if layer.head_norms else ())
    q, k, v, residual = _before(layer, saved, outputs, x, *group.parameters)
    del saved, raw, normed, kept
    return attend(q, k, v), residual


class _BeforeAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Layer, saved: Sequence[Any], outputs: Any, x: Tensor, *parameters: Tensor) -> Any:
        _save(ctx, layer, saved)
        return outputs

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor, dv: Tensor, dresidual: Tensor) -> tuple[Tensor | None, ...]:
        layer, (x, normed, factors, cos, sin, *raw) = _saved(ctx)
        group, tokens = layer.projections, x.shape[0] * x.shape[1]
        rotated = rope.rotate(dq, dk, cos, sin, rope.Rotation(dq.dtype, dk.dtype, False, inverse=True))
        dys = [each.transpose(1, 2) for each in (*rotated, dv)]
        dys[: len(raw)] = map(_norm_gradient, layer.head_norms, dys, raw)
        if (normed := if_kept(normed)) is None:
            normed = _normalise(layer.norms[0], as_matrix(x), group.dtype)
        dys = [each.reshape(tokens, -1) for each in dys]
        dnormed, gradients = group.backward(factors, dys, normed, ctx.needs_input_grad[3])
        dx = None if dnormed is None else _norm_gradient(layer.norms[0], dnormed, x, dresidual)
        return None, None, None, dx, *gradients


def _after_attention(attended: Tensor, x: Tensor, layer: Layer, factors: Tensor) -> Tensor:
    output, block, outer, has_backward = layer.output, layer.block, layer.norms[2:], torch.is_grad_enabled()
    terms = []
    with torch.no_grad():
        rows = attended.detach().reshape(x.shape[0] * x.shape[1], -1)
        (term,), h = output.forward(factors, rows), empty_dense(x, x.dtype)
        if outer:
            terms, term = [term, torch.empty_like(term)], _normalise(outer[0], term, x.dtype)
        normed = _normalise(layer.norms[1], term, output.dtype, x, h)
        projections = block.begin(factors, normed, has_backward)
        if outer:
            block.finish(factors, normed, projections, terms[1])
    del term
    saved = rows, h, spare(normed, Cost.NORM), factors, *projections, *terms
    y: Tensor = _after(layer, saved, attended, x, *output.parameters, *block.parameters)
    with torch.no_grad():  # Checkpointing stops its second run before this.
        if outer:
            term = _normalise(outer[1], terms[1], x.dtype).view_as(y)
        else:
            term = y if y.dtype == output.dtype else empty_dense(y, output.dtype)
            block.finish(factors, normed, projections, as_matrix(term))
        torch.add(h, term, out=y)
    return y


class _AfterAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Layer, saved: Sequence[Any], attended: Tensor, x: Tensor, *parameters: Tensor) -> Any:
        _save(ctx, layer, saved)
        ctx.shape = attended.shape
        return empty_dense(x, x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        layer, (attended, h, normed, factors, a, b, *terms) = _saved(ctx)
        output, block, norms, dtype = layer.output, layer.block, layer.norms, layer.output.dtype
        if (normed := if_kept(normed)) is None:
            normed = _normalise(norms[1], as_matrix(h), dtype)
        dterm = _norm_gradient(norms[3], dy, terms[1]) if terms else as_matrix(dy).to(dtype)
        dnormed, gradients = block.backward(factors, dterm, normed, (a, b), True)
        assert dnormed is not None
        del normed, a, b, dterm
        dh = _norm_gradient(norms[1], dnormed, h, dy)
        del dnormed
        dterm = _norm_gradient(norms[2], dh, terms[0]) if terms else as_matrix(dh).to(dtype)
        dattended, first = output.backward(factors, [dterm], attended, ctx.needs_input_grad[2])
        return None, None, None if dattended is None else dattended.view(ctx.shape), dh, *first, *gradients


def _save(ctx: Any, layer: Layer, saved: Sequence[Any]) -> None:
    ctx.save_for_backward(*saved)
    ctx.layer, ctx.versions = layer, _versions(layer)


def _versions(layer: Layer) -> list[int]:
    return [each._version for each in layer.frozen if not each.is_inference()]


def _saved(ctx: Any) -> tuple[Layer, Sequence[Any]]:
    refuse_second_derivative("A fused decoder layer")
    if ctx.versions != _versions(ctx.layer):
        raise RuntimeError(
            "A weight that is needed for gradient computation has been modified by an inplace operation; "
            "change it after the backward pass."
        )
    return ctx.layer, ctx.saved_tensors


def _normalise(
    norm: Norm, x: Tensor, dtype: torch.dtype, residual: Tensor | None = None, total: Tensor | None = None
) -> Tensor:
    """The norm of `x`, or of `x + residual`, which then goes to `total`."""
    y, (weight, eps, offset, mode) = empty_dense(x, dtype), norm
    rounds_first = mode == "llama" and (x if total is None else total).dtype != torch.float32
    norms.forward(x, residual, weight, None, y, total, None, eps, offset, rounds_first)
    return y


def _norm_gradient(norm: Norm, dy: Tensor, x: Tensor, dresidual: Tensor | None = None) -> Tensor:
    return norms.gradients(dy, x, norm.weight, dresidual, None, norms.Backward(norm.eps, norm.offset, None, None))[0]


_before, _after = direct_apply(_BeforeAttention), direct_apply(_AfterAttention)
