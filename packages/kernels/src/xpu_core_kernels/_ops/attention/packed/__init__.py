"""Causal attention over a flat list of tokens, forward and backward, in memory linear in their number.

One number for each key says who sees it: query i sees key j if `j <= i < ends[j]`. That describes packed documents,
padding, sliding windows, and replies that follow one shared prompt.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend
from torch.utils.checkpoint import checkpoint

from xpu_core_kernels._lib import autocast
from xpu_core_kernels._lib.operator import define
from xpu_core_kernels._ops.attention.packed import launch
from xpu_core_kernels._ops.attention.packed.visibility import Visibility

#: Without a fused kernel, queries go in chunks that have at most this many scores for each head.
_CHUNK_SCORES = 1 << 20
_CAUSAL: dict[str, Any] = {"is_causal": True, "enable_gqa": True}


def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visibility: Visibility,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`q`, `k`, `v` and the result are (tokens, heads, size). The options are those of `attention`."""
    q, k, v = autocast.operand(q), autocast.operand(k), autocast.operand(v)
    options = launch.Options(q.shape[-1] ** -0.5 if scale is None else float(scale), softcap or 0.0)
    with torch.autocast(q.device.type, enabled=False):
        can_launch = launch.can_launch(q, v)
        # On NVIDIA's GPUs one launch of ours takes less time than gathering the sequences for PyTorch's kernel.
        is_faster = can_launch and q.is_cuda and len(visibility.sequences) > 1
        if softcap is None and sinks is None and visibility.sequences and not is_faster and _pytorch_fuses(q, k, v):
            return _by_sequence(q, k, v, visibility, options.scale)
        if can_launch:
            operands = q.contiguous(), k.contiguous(), v.contiguous()
            return _forward(*operands, sinks, visibility.starts, visibility.ends, options)
        return _in_chunks(q, k, v, sinks, visibility, options)


def _pytorch_fuses(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether PyTorch has a kernel for plain causal attention here. Without one, it would store all the scores."""
    return bool(torch._fused_sdp_choice(*_heads_first(q[None], k[None], v[None]), **_CAUSAL) > SDPBackend.MATH.value)


def _heads_first(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


def _by_sequence(q: Tensor, k: Tensor, v: Tensor, visibility: Visibility, scale: float) -> Tensor:
    """PyTorch's causal kernel, on batches of whole sequences. Padding at their ends needs no mask."""

    def attend(*operands: Tensor) -> Tensor:
        y = functional.scaled_dot_product_attention(*_heads_first(*operands), scale=scale, **_CAUSAL)
        return y.transpose(1, 2).flatten(0, 1)

    if len(visibility.sequences) == 1:
        return attend(q[None], k[None], v[None])
    parts = [
        attend(*(each.index_select(0, batch.flatten()).unflatten(0, batch.shape) for each in (q, k, v)))
        for batch in visibility.batches
    ]
    return (parts[0] if len(parts) == 1 else torch.cat(parts)).index_select(0, visibility.places)


def _in_chunks(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, visibility: Visibility, options: launch.Options
) -> Tensor:
    """PyTorch's products on a few queries at a time, which the backward pass repeats."""
    parts, rows = [], max(_CHUNK_SCORES // visibility.longest_reach, 16)
    rows = min(rows, math.isqrt(_CHUNK_SCORES))
    for first, queries in zip(range(0, len(q), rows), q.split(rows), strict=True):
        keys = slice(visibility.first_key_of(first), first + len(queries))
        given = queries, k[keys], v[keys], sinks, visibility.ends[keys] - keys.start, options
        parts.append(checkpoint(formula, *given, use_reentrant=False, preserve_rng_state=False))
    return torch.cat(parts)


def formula(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, ends: Tensor, options: launch.Options) -> Tensor:
    """In plain PyTorch. The queries are those of the last tokens."""
    keys = torch.arange(len(k), device=q.device)
    queries = keys[len(k) - len(q) :, None]
    seen = (keys <= queries) & (queries < ends)
    scores = torch.einsum("qhgd,khd->hgqk", q.unflatten(1, (k.shape[1], -1)), k)
    scores = scores.to(torch.promote_types(q.dtype, torch.float32)) * options.scale
    if options.softcap:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    # A last score takes the whole softmax of a query that sees nothing.
    lowest = scores.new_full((q.shape[1],), torch.finfo(scores.dtype).min)
    last = (lowest if sinks is None else sinks.to(scores.dtype).maximum(lowest)).view(*scores.shape[:2], 1, 1)
    scores = torch.cat([scores.where(seen, -math.inf), last.expand(*scores.shape[:3], 1)], -1)
    return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1)[..., :-1].to(v.dtype), v).flatten(1, 2)


def _save(ctx: Any, output: tuple[Tensor, Tensor], q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> None:
    sinks, starts, ends, ctx.options = rest
    ctx.save_for_backward(sinks, q, k, v, *output, starts, ends)


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    sinks, q, k, v, y, log_totals, starts, ends = ctx.saved_tensors
    *gradients, means = _backward(dy, q, k, v, y, log_totals, starts, ends, ctx.options)
    if not ctx.needs_input_grad[3]:
        return *gradients, None
    return *gradients, -((sinks.float()[:, None] - log_totals).exp() * means).sum(1).to(sinks.dtype)


_forward = define("packed_attention", launch.forward, launch.allocate, _save, _differentiate, first_only=True)
_backward = define("packed_attention_backward", launch.backward, launch.allocate_gradients)
