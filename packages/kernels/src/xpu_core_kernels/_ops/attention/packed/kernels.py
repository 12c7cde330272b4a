"""Attention over a flat list of tokens, with the softmax taken online, and its gradients.

Query i sees key j if `j <= i < ends[j]`, and `starts[i]` is no later than the first such key. The tensors are
contiguous, of shape (tokens, heads, SIZE). GROUP query heads share a head of keys and values, and WIDTH is the block
that holds a head. A program owns OWN tokens of one head, and visits the tokens on the other side STEP at a time.
With IO it moves them with Intel's 2D block messages. To save registers, it may then make only PART of the columns of
its queries' results.
"""

import triton
import triton.language as tl

from xpu_core_kernels._lib.block_io.kernels import load_2d, store_2d
from xpu_core_kernels._lib.kernels import LOWEST, NEGATIVE_INFINITY, cap_ratio, divide, exp, kernel


@triton.jit
def _load(
    base,
    first,
    tokens,
    head,
    HEADS: tl.constexpr,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    IO: tl.constexpr,
    T: tl.constexpr = False,
    column=0,
):
    """One head of COUNT tokens, transposed with T."""
    if IO:
        block = load_2d(base + head * SIZE, tokens, SIZE, HEADS * SIZE, first, column, COUNT, WIDTH, T)
    else:
        pointers, inside = _pointers(base, first, tokens, head, HEADS, COUNT, SIZE, WIDTH)
        block = tl.load(pointers, mask=inside, other=0.0)
        block = tl.trans(block) if T else block
    return block


@triton.jit
def _transposed(
    block, base, first, tokens, head, HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, IO: tl.constexpr
):
    """A 2D block load transposes for nothing, so there a block that has been loaded is loaded again."""
    return _load(base, first, tokens, head, HEADS, block.shape[0], SIZE, WIDTH, IO, True) if IO else tl.trans(block)


@triton.jit
def _store(
    base,
    first,
    tokens,
    head,
    values,
    HEADS: tl.constexpr,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    IO: tl.constexpr,
    column=0,
):
    values = values.to(base.dtype.element_ty)
    if IO:
        store_2d(base + head * SIZE, tokens, SIZE, HEADS * SIZE, first, column, values)
    else:
        pointers, inside = _pointers(base, first, tokens, head, HEADS, COUNT, SIZE, WIDTH)
        tl.store(pointers, values, mask=inside)


@triton.jit
def _pointers(
    base, first, tokens, head, HEADS: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr
):
    rows, columns = first + tl.arange(0, COUNT)[:, None], tl.arange(0, WIDTH)[None, :]
    return base + (rows.to(tl.int64) * HEADS + head) * SIZE + columns, (rows < tokens) & (columns < SIZE)


@triton.jit
def _scores(products, queries, keys, ends, scale, softcap, dtype_ptr, CAP: tl.constexpr):
    """The scores, which are -inf where the key is not seen, and their derivative by the products."""
    scores, slope = products * scale, scale
    if CAP:
        ratio = cap_ratio(scores, softcap, dtype_ptr)
        scores, slope = softcap * ratio, scale * (1.0 - ratio * ratio)
    return tl.where((keys <= queries) & (queries < ends), scores, NEGATIVE_INFINITY), slope


@triton.jit
def _own_queries(starts_ptr, tokens, program, HEADS: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr):
    """The program's head and first query, and the range of keys that its queries may see. Long ranges go first."""
    first = (tl.cdiv(tokens, OWN) - 1 - program // HEADS) * OWN
    begin = tl.load(starts_ptr + first) // STEP * STEP
    return program % HEADS, first, begin, tl.minimum(first + OWN, tokens)


@kernel
def packed_attention_forward(
    q_ptr,
    k_ptr,
    v_ptr,
    starts_ptr,
    ends_ptr,
    sinks_ptr,
    y_ptr,
    log_totals_ptr,
    tokens: tl.int64,
    scale,
    softcap,
    CAP: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    IO: tl.constexpr,
    PART: tl.constexpr,
):
    """`log_totals` gets the logarithm of each softmax's denominator, as (heads, tokens)."""
    tokens = tokens.to(tl.int32)
    program, column = tl.program_id(0) // (WIDTH // PART), tl.program_id(0) % (WIDTH // PART) * PART
    head, first, begin, end = _own_queries(starts_ptr, tokens, program, HEADS, OWN, STEP)
    queries = first + tl.arange(0, OWN)
    q = _load(q_ptr, first, tokens, head, HEADS, OWN, SIZE, WIDTH, IO)
    peak, total = tl.full((OWN,), LOWEST, tl.float32), tl.zeros((OWN,), tl.float32)
    sums = tl.zeros((OWN, PART), tl.float32)
    if sinks_ptr is not None:  # A sink is one more score, with no value.
        sink = tl.load(sinks_ptr + head).to(tl.float32)
        peak = tl.maximum(peak, sink)
        total = exp(sink - peak, y_ptr)
    for start in tl.range(begin, end, STEP, num_stages=STAGES):
        keys = start + tl.arange(0, STEP)
        ends = tl.load(ends_ptr + keys, mask=keys < tokens, other=0)
        products = tl.dot(q, _load(k_ptr, start, tokens, head // GROUP, HEADS // GROUP, STEP, SIZE, WIDTH, IO, True))
        scores, _ = _scores(products, queries[:, None], keys[None, :], ends[None, :], scale, softcap, y_ptr, CAP)
        higher = tl.maximum(peak, tl.max(scores, 1))
        shares, decay = exp(scores - higher[:, None], y_ptr), exp(peak - higher, y_ptr)
        v = _load(v_ptr, start, tokens, head // GROUP, HEADS // GROUP, STEP, SIZE, PART, IO, False, column)
        sums = tl.dot(shares.to(v.dtype), v, sums * decay[:, None])
        peak, total = higher, total * decay + tl.sum(shares, 1)
    total = tl.where(total == 0.0, 1.0, total)  # A query that sees nothing gets zeros.
    _store(y_ptr, first, tokens, head, sums * divide(1.0, total)[:, None], HEADS, OWN, SIZE, PART, IO, column)
    tl.store(
        log_totals_ptr + head.to(tl.int64) * tokens + queries,
        peak + tl.log(total),
        mask=(queries < tokens) & (column == 0),
    )


@kernel
def packed_attention_backward_queries(
    q_ptr,
    k_ptr,
    v_ptr,
    starts_ptr,
    ends_ptr,
    dy_ptr,
    log_totals_ptr,
    y_ptr,
    means_ptr,
    dq_ptr,
    tokens: tl.int64,
    scale,
    softcap,
    CAP: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    IO: tl.constexpr,
    PART: tl.constexpr,
):
    """`means` gets `sum(y * dy)`, which is the mean of the shares' gradients, weighted by the shares."""
    tokens = tokens.to(tl.int32)
    program, column = tl.program_id(0) // (WIDTH // PART), tl.program_id(0) % (WIDTH // PART) * PART
    head, first, begin, end = _own_queries(starts_ptr, tokens, program, HEADS, OWN, STEP)
    queries = first + tl.arange(0, OWN)
    q = _load(q_ptr, first, tokens, head, HEADS, OWN, SIZE, WIDTH, IO)
    dy = _load(dy_ptr, first, tokens, head, HEADS, OWN, SIZE, WIDTH, IO)
    means = tl.sum(_load(y_ptr, first, tokens, head, HEADS, OWN, SIZE, WIDTH, IO).to(tl.float32) * dy.to(tl.float32), 1)
    per_query = head.to(tl.int64) * tokens + queries
    tl.store(means_ptr + per_query, means, mask=(queries < tokens) & (column == 0))
    log_totals = tl.load(log_totals_ptr + per_query, mask=queries < tokens, other=0.0)
    dq = tl.zeros((OWN, PART), tl.float32)
    for start in tl.range(begin, end, STEP, num_stages=STAGES):
        keys = start + tl.arange(0, STEP)
        ends = tl.load(ends_ptr + keys, mask=keys < tokens, other=0)
        k = _load(k_ptr, start, tokens, head // GROUP, HEADS // GROUP, STEP, SIZE, PART, IO, False, column)
        products = tl.dot(q, _transposed(k, k_ptr, start, tokens, head // GROUP, HEADS // GROUP, SIZE, WIDTH, IO))
        scores, slope = _scores(products, queries[:, None], keys[None, :], ends[None, :], scale, softcap, y_ptr, CAP)
        if IO:  # Holding it across the loop would spill.
            dy = _load(dy_ptr, first, tokens, head, HEADS, OWN, SIZE, WIDTH, IO)
        dshares = tl.dot(dy, _load(v_ptr, start, tokens, head // GROUP, HEADS // GROUP, STEP, SIZE, WIDTH, IO, True))
        dproducts = exp(scores - log_totals[:, None], y_ptr) * (dshares - means[:, None]) * slope
        dq = tl.dot(dproducts.to(k.dtype), k, dq)
    _store(dq_ptr, first, tokens, head, dq, HEADS, OWN, SIZE, PART, IO, column)


@kernel
def packed_attention_backward_keys(
    q_ptr,
    k_ptr,
    v_ptr,
    ends_ptr,
    dy_ptr,
    log_totals_ptr,
    means_ptr,
    dk_ptr,
    dv_ptr,
    tokens: tl.int64,
    scale,
    softcap,
    CAP: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    IO: tl.constexpr,
):
    """The gradients of the keys and of the values. Where registers are short, a launch leaves one of them out."""
    KEY_HEADS: tl.constexpr = HEADS // GROUP
    tokens, key_head, first = tokens.to(tl.int32), tl.program_id(0) % KEY_HEADS, tl.program_id(0) // KEY_HEADS * OWN
    keys = first + tl.arange(0, OWN)
    ends = tl.load(ends_ptr + keys, mask=keys < tokens, other=0)
    k = _load(k_ptr, first, tokens, key_head, KEY_HEADS, OWN, SIZE, WIDTH, IO)
    v = _load(v_ptr, first, tokens, key_head, KEY_HEADS, OWN, SIZE, WIDTH, IO)
    dk, dv = tl.zeros((OWN, WIDTH), tl.float32), tl.zeros((OWN, WIDTH), tl.float32)
    steps = tl.cdiv(tl.maximum(tl.max(ends) - first, 0), STEP)
    for turn in tl.range(0, GROUP * steps, num_stages=STAGES):
        head, start = key_head * GROUP + turn % GROUP, first + turn // GROUP * STEP
        queries = start + tl.arange(0, STEP)
        per_query = head.to(tl.int64) * tokens + queries
        q = _load(q_ptr, start, tokens, head, HEADS, STEP, SIZE, WIDTH, IO)
        products = tl.dot(k, _transposed(q, q_ptr, start, tokens, head, HEADS, SIZE, WIDTH, IO))
        scores, slope = _scores(products, queries[None, :], keys[:, None], ends[:, None], scale, softcap, q_ptr, CAP)
        shares = exp(scores - tl.load(log_totals_ptr + per_query, mask=queries < tokens, other=0.0)[None, :], q_ptr)
        dy = _load(dy_ptr, start, tokens, head, HEADS, STEP, SIZE, WIDTH, IO)
        if dv_ptr is not None:
            dv = tl.dot(shares.to(dy.dtype), dy, dv)
        if dk_ptr is not None:
            means = tl.load(means_ptr + per_query, mask=queries < tokens, other=0.0)
            dshares = tl.dot(v, _transposed(dy, dy_ptr, start, tokens, head, HEADS, SIZE, WIDTH, IO))
            dk = tl.dot((shares * (dshares - means[None, :]) * slope).to(q.dtype), q, dk)
    if dk_ptr is not None:
        _store(dk_ptr, first, tokens, key_head, dk, KEY_HEADS, OWN, SIZE, WIDTH, IO)
    if dv_ptr is not None:
        _store(dv_ptr, first, tokens, key_head, dv, KEY_HEADS, OWN, SIZE, WIDTH, IO)
