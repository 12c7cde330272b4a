"""Attention of one query for each head, with the softmax taken online.

A program takes HEADS query heads that share a head of the cache, and one of `splits` equal stretches of the tokens that
they see. With one split it writes the result. With more, it leaves for each head its weighted sum of values, its
greatest score and its sum of exponentials, and `attention_merge` joins those.

With DOT, both products are `tl.dot`. Without, they are taken element by element, and each of a step's TOKENS rows keeps
a softmax of its own, so that warps exchange nothing until the end. That needs far fewer registers.

SIZE and VALUE_SIZE are the head sizes, and WIDTH and VALUE_WIDTH the blocks that hold them. All strides of the cache
are multiples of VEC.
"""

import triton
import triton.language as tl

from xpu_core_kernels._lib.kernels import LOWEST, NEGATIVE_INFINITY, cap_ratio, divide, exp, kernel


@triton.jit
def _normalised(sums, total):
    """A head that sees no token gets zeros."""
    return divide(sums, tl.where(total == 0.0, 1.0, total))


@triton.jit
def _slots(oldest_slot, index, capacity):
    slots = oldest_slot + index
    return tl.where(slots < capacity, slots, slots - capacity)


@triton.jit
def _load_tokens(head_ptr, stride, slots, inside, columns, SIZE: tl.constexpr, VEC: tl.constexpr):
    return tl.load(head_ptr + slots * (stride // VEC * VEC) + columns, mask=inside & (columns < SIZE), other=0.0)


@triton.jit
def _masked(scores, mask_ptr, slots, inside, softcap, dtype_ptr, CAP: tl.constexpr):
    """The scores after the cap, and -inf for the tokens that are not seen."""
    if mask_ptr is not None:
        inside = tl.load(mask_ptr + slots, mask=inside, other=0) != 0
    if CAP:
        scores = softcap * cap_ratio(scores, softcap, dtype_ptr)
    return tl.where(inside, scores, NEGATIVE_INFINITY)


@kernel
def attention_scan(
    q_ptr,
    keys_ptr,
    values_ptr,
    position_ptr,
    mask_ptr,
    sinks_ptr,
    y_ptr,
    sums_ptr,
    statistics_ptr,
    cache_heads: tl.int64,
    group: tl.int64,
    capacity: tl.int64,
    window: tl.int64,
    splits: tl.int64,
    position_stride: tl.int64,
    mask_stride: tl.int64,
    key_batch_stride: tl.int64,
    key_head_stride: tl.int64,
    key_stride: tl.int64,
    value_batch_stride: tl.int64,
    value_head_stride: tl.int64,
    value_stride: tl.int64,
    scale,
    softcap,
    CAP: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    VEC: tl.constexpr,
    DOT: tl.constexpr,
    HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """`group` query heads share a head of the cache. `window` is at most `capacity`."""
    cache_heads, group, splits = cache_heads.to(tl.int32), group.to(tl.int32), splits.to(tl.int32)
    capacity, head_tiles = capacity.to(tl.int32), tl.cdiv(group, HEADS)
    split, rest = tl.program_id(0) % splits, tl.program_id(0) // splits
    members, rest = rest % head_tiles * HEADS + tl.arange(0, HEADS), rest // head_tiles
    batch, cache_head = (rest // cache_heads).to(tl.int64), rest % cache_heads
    live, rows = members < group, rest.to(tl.int64) * group + members
    columns, value_columns = tl.arange(0, WIDTH)[None, :], tl.arange(0, VALUE_WIDTH)[None, :]
    q = tl.load(q_ptr + rows[:, None] * SIZE + columns, mask=live[:, None] & (columns < SIZE), other=0.0)

    count = tl.maximum(tl.load(position_ptr + batch * position_stride).to(tl.int32) + 1, 0)
    seen = tl.minimum(count, window.to(tl.int32))
    oldest_slot, span = (count - seen) % capacity, tl.cdiv(seen, splits * TOKENS) * TOKENS
    end = tl.minimum((split + 1) * span, seen)
    keys_ptr += (batch * key_batch_stride + cache_head * key_head_stride) // VEC * VEC
    values_ptr += (batch * value_batch_stride + cache_head * value_head_stride) // VEC * VEC

    if mask_ptr is not None:
        mask_ptr += batch * mask_stride

    if DOT:
        peak, total = tl.full((HEADS,), LOWEST, tl.float32), tl.zeros((HEADS,), tl.float32)
        sums = tl.zeros((HEADS, VALUE_WIDTH), tl.float32)
        for start in tl.range(split * span, end, TOKENS, num_stages=STAGES):
            index = start + tl.arange(0, TOKENS)
            inside, slots = index < end, _slots(oldest_slot, index, capacity)
            keys = _load_tokens(keys_ptr, key_stride, slots[:, None], inside[:, None], columns, SIZE, VEC)
            values = _load_tokens(
                values_ptr, value_stride, slots[:, None], inside[:, None], value_columns, VALUE_SIZE, VEC
            )
            scores = tl.dot(q, tl.trans(keys)) * scale
            scores = _masked(scores, mask_ptr, slots[None, :], inside[None, :], softcap, y_ptr, CAP)
            higher = tl.maximum(peak, tl.max(scores, 1))
            shares, decay = exp(scores - higher[:, None], y_ptr), exp(peak - higher, y_ptr)
            sums = tl.dot(shares.to(values.dtype), values, sums * decay[:, None])
            peak, total = higher, total * decay + tl.sum(shares, 1)
    else:
        peaks, totals = tl.full((HEADS, TOKENS, 1), LOWEST, tl.float32), tl.zeros((HEADS, TOKENS, 1), tl.float32)
        all_sums = tl.zeros((HEADS, TOKENS, VALUE_WIDTH), tl.float32)
        for start in tl.range(split * span, end, TOKENS, num_stages=STAGES):
            index = start + tl.arange(0, TOKENS)[None, :, None]
            inside, slots = index < end, _slots(oldest_slot, index, capacity)
            keys = _load_tokens(keys_ptr, key_stride, slots, inside, columns[None, :, :], SIZE, VEC)
            values = _load_tokens(values_ptr, value_stride, slots, inside, value_columns[None, :, :], VALUE_SIZE, VEC)
            scores = tl.sum(q[:, None, :].to(tl.float32) * keys.to(tl.float32), 2)[:, :, None] * scale
            scores = _masked(scores, mask_ptr, slots, inside, softcap, y_ptr, CAP)
            higher = tl.maximum(peaks, scores)
            shares, decay = exp(scores - higher, y_ptr), exp(peaks - higher, y_ptr)
            peaks, totals, all_sums = higher, totals * decay + shares, all_sums * decay + shares * values.to(tl.float32)
        peak = tl.max(tl.max(peaks, 2), 1)
        decays = exp(peaks - peak[:, None, None], y_ptr)
        total, sums = tl.sum(tl.sum(totals * decays, 2), 1), tl.sum(all_sums * decays, 1)

    if sinks_ptr is not None:  # A sink is one more score, with no value. The first split has it.
        sinks = tl.load(sinks_ptr + cache_head * group + members, mask=live & (split == 0), other=NEGATIVE_INFINITY)
        with_sink = tl.maximum(peak, sinks.to(tl.float32))
        kept = exp(peak - with_sink, y_ptr)
        peak, total, sums = with_sink, total * kept + exp(sinks.to(tl.float32) - with_sink, y_ptr), sums * kept[:, None]
    stored = live[:, None] & (value_columns < VALUE_SIZE)
    if splits == 1:
        y = _normalised(sums, total[:, None]).to(y_ptr.dtype.element_ty)
        tl.store(y_ptr + rows[:, None] * VALUE_SIZE + value_columns, y, mask=stored)
    else:
        parts = rows * splits + split
        tl.store(sums_ptr + parts[:, None] * VALUE_SIZE + value_columns, sums, mask=stored)
        tl.store(statistics_ptr + 2 * parts, peak, mask=live)
        tl.store(statistics_ptr + 2 * parts + 1, total, mask=live)


@kernel
def attention_merge(
    sums_ptr,
    statistics_ptr,
    y_ptr,
    splits: tl.int64,
    VALUE_SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A program joins COLUMNS columns of one head. There are at most SPLITS splits."""
    BLOCKS: tl.constexpr = (VALUE_SIZE + COLUMNS - 1) // COLUMNS
    row, index = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.arange(0, SPLITS)[:, None]
    columns = tl.program_id(0) % BLOCKS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    parts, live, inside = row * splits + index, index < splits, columns < VALUE_SIZE
    peaks = tl.load(statistics_ptr + 2 * parts, mask=live, other=LOWEST)
    totals = tl.load(statistics_ptr + 2 * parts + 1, mask=live, other=0.0)
    sums = tl.load(sums_ptr + parts * VALUE_SIZE + columns, mask=live & inside, other=0.0)
    shares = exp(peaks - tl.max(peaks, 0)[None, :], y_ptr)
    y = _normalised(tl.sum(shares * sums, 0)[None, :], tl.sum(shares * totals, 0)[None, :])
    tl.store(y_ptr + row * VALUE_SIZE + columns, y.to(y_ptr.dtype.element_ty), mask=inside)
