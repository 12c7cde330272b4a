"""Attention of each sequence's newest token over its cache. Inference only."""

import math

import torch
from torch import Tensor

from xpu_core_kernels._lib import autocast
from xpu_core_kernels._lib.checks import check_float, check_tensor, check_vector, number, positive
from xpu_core_kernels._lib.errors import InputError, InputTypeError
from xpu_core_kernels._lib.operator import define, refuse_gradients
from xpu_core_kernels._lib.public import formula_of, public
from xpu_core_kernels._lib.sharding import has_dtensor, on_shards
from xpu_core_kernels._ops.attention.cache import check_cache
from xpu_core_kernels._ops.attention.cached import launch

MAX_HEAD_SIZE = 512


@public
def attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    position: Tensor,
    *,
    mask: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`softmax(scale * q @ keys.mT) @ values` over the tokens up to `position`, as (batch, heads, 1, value size).

    The time follows the tokens that are seen, not the capacity. A head that sees none gets zeros.

    Args:
        q: (batch, heads, 1, head size). Each run of `heads // cache heads` of them shares a head of the cache.
        keys: (batch, cache heads, capacity, head size). The token at position p is in the slot `p % capacity`. Slots
            of no token, or of one outside the window, are never read.
        values: The same, with a head size of their own.
        position: Integers: the newest token's position, for all sequences or for each.
        mask: (batch, capacity) booleans, false for the slots that hold padding. Those must hold finite values.
        scale: By default `head size ** -0.5`.
        window: Only this many of the newest tokens are seen.
        softcap: Replaces the scaled scores by `softcap * tanh(scores / softcap)`.
        sinks: (heads,). One more score for each head, which takes its share of the softmax and has no value.
    """
    op = "attention"
    if has_dtensor(q, keys, values, position, mask, sinks):

        def local(q: Tensor, keys: Tensor, values: Tensor, position: Tensor, mask: Tensor, sinks: Tensor) -> Tensor:
            return attention(
                q, keys, values, position, mask=mask, scale=scale, window=window, softcap=softcap, sinks=sinks
            )

        inputs = (q, "b..."), (keys, "b..."), (values, "b..."), (position.reshape(-1), "b"), (mask, "b."), (sinks, ".")
        return on_shards(op, local, "b...", *inputs)
    check_float(op, "q", q)
    check_cache(op, keys, values, position, q)
    refuse_gradients(op, q, keys, values, sinks)
    batch, cache_heads, capacity, size = keys.shape
    if q.dim() != 4 or (q.shape[0], q.shape[2], q.shape[3]) != (batch, 1, size) or q.shape[1] % cache_heads:
        raise InputError(f"{op}: q has shape {tuple(q.shape)}; pass ({batch}, a multiple of {cache_heads}, 1, {size}).")
    if max(size, values.shape[3]) > MAX_HEAD_SIZE:
        raise InputError(f"{op}: a head is wider than {MAX_HEAD_SIZE}; use scaled_dot_product_attention for it.")
    q, keys, values = autocast.operand(q), autocast.operand(keys), autocast.operand(values)
    if not q.dtype == keys.dtype == values.dtype:
        raise InputTypeError(
            f"{op}: q, keys and values are {q.dtype}, {keys.dtype} and {values.dtype}; convert them to one dtype."
        )
    if mask is not None:
        check_tensor(op, "mask", mask, q)
        if mask.dtype != torch.bool or mask.shape != (batch, capacity):
            raise InputError(
                f"{op}: mask is {mask.dtype} of shape {tuple(mask.shape)}; pass ({batch}, {capacity}) booleans."
            )
    check_vector(op, "sinks", sinks, q.shape[1], q)
    if window is not None and (not isinstance(window, int) or window < 1):
        raise InputError(f"{op}: window is {window!r}; pass a positive int, or None.")
    scale = size**-0.5 if scale is None else number(op, "scale", scale)
    options = launch.Options(scale, window or 0, 0.0 if softcap is None else positive(op, "softcap", softcap))
    return _attention_op(q, keys, values, position, mask, sinks, options)


@formula_of("attention")
def _attention_formula(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    position: Tensor,
    *,
    mask: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    (batch, cache_heads, capacity, size), heads = keys.shape, q.shape[1]
    position = position.long().reshape(-1, 1)
    ages = (position - torch.arange(capacity, device=q.device)) % capacity
    seen = (ages <= position) & (ages < (window or capacity))
    seen = seen if mask is None else seen & mask
    grouped = q.reshape(batch, cache_heads, heads // cache_heads, size)
    scores = grouped @ keys.mT * (size**-0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32)).where(seen[:, None, None], -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores.dtype).reshape(cache_heads, -1, 1).expand(batch, -1, -1, 1)], -1)
    shares = scores.softmax(-1)[..., :capacity].where(seen[:, None, None], 0.0).to(q.dtype)
    return (shares @ values.where(seen[:, None, :, None], 0.0)).reshape(batch, heads, 1, values.shape[3])


_attention_op = define("attention", launch.attend, launch.allocate)
