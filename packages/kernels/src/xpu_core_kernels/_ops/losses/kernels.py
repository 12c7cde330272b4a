"""Cross entropy over logits that may come in chunks of classes.

`loss_scan` sums up pieces of rows, `loss_merge` joins each row's pieces, `loss_total` reduces over the rows, and
`loss_backward` gives a chunk's gradient. A row's maximum and its sum of exponentials are kept apart, since their
log-sum-exp would round away the digits of large logits.

A row's loss is `on_label` times its label's term, plus (with SMOOTH) `per_class` times every class's. Class
probabilities are the case of 0 and 1, with a row of class weights for each row of logits.

`statistics` has five numbers per row, and one more row with what the loss and the z-loss were divided by.
"""

# Triton 3.3 goes on compiling what follows a `return` inside an `if`, so the `else` is needed.
# ruff: noqa: RET505

import triton
import triton.language as tl
from triton.language.extra import libdevice

from xpu_core_kernels._lib.kernels import (
    LOWEST,
    NEGATIVE_INFINITY,
    bulk_start,
    bulk_width,
    columns_inside,
    divide,
    exp,
    kernel,
    load_block,
    per_row,
    row_ends,
    row_max,
    row_numbers,
    row_sum,
    row_sums,
    store_block,
)


@triton.jit
def _tanh(x, like):
    """tanh, from one exponential where the logits have 16 bits."""
    if like.dtype.element_ty == tl.float32:
        return libdevice.tanh(x)
    else:
        series = x * (1.0 + x * x * (-1.0 / 3.0 + x * x * (2.0 / 15.0)))
        return tl.where(tl.abs(x) < 0.125, series, 1.0 - 2.0 / (1.0 + exp(2.0 * x, like)))


@triton.jit
def _shrink(x, softcap, like):
    return _tanh(divide(x, softcap) if like.dtype.element_ty == tl.float32 else x * (1.0 / softcap), like)


@triton.jit
def _load_capped(logits_ptr, rows, stride, start, mask, softcap, CAP: tl.constexpr, VEC: tl.constexpr):
    x = load_block(logits_ptr, rows, stride, start, mask, VEC, NEGATIVE_INFINITY)
    return tl.where(mask, softcap * _shrink(x, softcap, logits_ptr), NEGATIVE_INFINITY) if CAP else x


@kernel
def loss_scan(
    logits_ptr,
    target_ptr,
    weight_ptr,
    summary_ptr,
    height: tl.int64,
    width: tl.int64,
    stride: tl.int64,
    weight_stride: tl.int64,
    first_class: tl.int64,
    first_piece: tl.int64,
    span: tl.int64,
    softcap,
    CAP: tl.constexpr,
    SMOOTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    VEC: tl.constexpr,
    ENDS: tl.constexpr,
):
    """Each program takes `span` blocks of columns, and writes five numbers to `summary[piece, row]`.

    They are the maximum m, sum(exp(x - m)), the target's x or else 0, sum(w * (m - x)) and sum(w). ENDS go to the
    first piece, and are for logits with no weights.
    """
    pieces = tl.cdiv(width, span * COLUMNS).to(tl.int32)
    piece = (tl.program_id(0) % pieces).to(tl.int64)
    begin = piece * span * COLUMNS
    end = tl.minimum(begin + span * COLUMNS, width)
    rows = row_numbers(tl.program_id(0) // pieces, ROWS)
    live = rows < height
    column = tl.load(target_ptr + rows, mask=live, other=-1) - first_class
    bulk = bulk_width(width, ENDS)
    if ENDS:
        at_ends, in_ends = row_ends(rows, live & (piece == 0), width, stride)
        ends = _load_capped(logits_ptr, rows, stride, at_ends, in_ends, softcap, CAP, 1)

    peak = per_row(LOWEST, ROWS)
    totals = tl.zeros((ROWS, COLUMNS), tl.float32)
    gaps = tl.zeros((ROWS, COLUMNS), tl.float32)
    masses = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in tl.range(begin, tl.minimum(end, bulk), COLUMNS, num_stages=STAGES):
        mask = live & columns_inside(bulk, start, COLUMNS, VEC)
        x = _load_capped(logits_ptr, rows, stride, start, mask, softcap, CAP, VEC)
        higher = tl.maximum(peak, row_max(x))
        totals = totals * exp(peak - higher, logits_ptr) + exp(x - higher, logits_ptr)
        if SMOOTH:
            if weight_ptr is None:
                weight = tl.where(mask, 1.0, 0.0)
            else:
                weight = load_block(weight_ptr, rows, weight_stride, first_class // VEC * VEC + start, mask, VEC)
            gaps += tl.where(peak > LOWEST, higher - peak, 0.0) * masses + tl.where(mask, weight * (higher - x), 0.0)
            masses += weight
        peak = higher

    here = live & (column >= begin) & (column < end)
    picked = tl.load(logits_ptr + rows * stride + column, mask=here, other=0.0).to(tl.float32)
    total = row_sum(totals)
    if SMOOTH:
        gap, mass = row_sums(gaps, masses)
    if ENDS:
        higher = tl.maximum(peak, row_max(ends))
        total = total * exp(peak - higher, logits_ptr) + row_sum(exp(ends - higher, logits_ptr))
        if SMOOTH:
            gap += tl.where(peak > LOWEST, higher - peak, 0.0) * mass + row_sum(tl.where(in_ends, higher - ends, 0.0))
            mass += row_sum(in_ends.to(tl.float32))
        peak = higher
    if CAP:
        picked = softcap * _shrink(picked, softcap, logits_ptr)
    summary = summary_ptr + ((first_piece + piece) * height + rows) * 5
    tl.store(summary, peak, mask=live)
    tl.store(summary + 1, total, mask=live)
    tl.store(summary + 2, picked, mask=live)
    if SMOOTH:
        tl.store(summary + 3, gap, mask=live)
        tl.store(summary + 4, mass, mask=live)


@kernel
def loss_merge(
    summary_ptr,
    target_ptr,
    weight_ptr,
    statistics_ptr,
    losses_ptr,
    subtotals_ptr,
    height: tl.int64,
    classes: tl.int64,
    pieces: tl.int64,
    ignore_index: tl.int64,
    on_label,
    per_class,
    z_loss,
    SMOOTH: tl.constexpr,
    ROWS: tl.constexpr,
    PIECES: tl.constexpr,
):
    """Writes the statistics, and either each row's loss or this program's subtotals for `loss_total`.

    A label out of range makes its row's loss and gradient NaN.
    """
    rows = row_numbers(tl.program_id(0), ROWS)
    live = rows < height
    target = tl.load(target_ptr + rows, mask=live, other=0)
    peak = tl.full((ROWS, 1), LOWEST, tl.float32)
    total = tl.zeros((ROWS, 1), tl.float32)
    picked = tl.zeros((ROWS, 1), tl.float32)
    gap = tl.zeros((ROWS, 1), tl.float32)
    mass = tl.zeros((ROWS, 1), tl.float32)
    for first in range(0, pieces, PIECES):
        piece = first + tl.arange(0, PIECES)[None, :]
        mask = live & (piece < pieces)
        summary = summary_ptr + (piece * height + rows) * 5
        peaks = tl.load(summary, mask=mask, other=LOWEST)
        totals = tl.load(summary + 1, mask=mask, other=0.0)
        picked += row_sum(tl.load(summary + 2, mask=mask, other=0.0))
        higher = tl.maximum(peak, row_max(peaks))
        total = total * libdevice.exp(peak - higher) + row_sum(totals * libdevice.exp(peaks - higher))
        if SMOOTH:
            masses = tl.load(summary + 4, mask=mask, other=0.0)
            gaps = tl.load(summary + 3, mask=mask, other=0.0) + tl.where(mask, higher - peaks, 0.0) * masses
            gap += tl.where(peak > LOWEST, higher - peak, 0.0) * mass + row_sum(gaps)
            mass += row_sum(masses)
        peak = higher

    counted = live & (target != ignore_index)
    valid = counted & (target >= 0) & (target < classes)
    if weight_ptr is None:
        share = tl.where(valid, 1.0, float("nan"))
    else:
        share = tl.load(weight_ptr + target, mask=valid, other=float("nan"))
    share = tl.where(counted, share, 0.0)
    log_total = libdevice.log(total)
    on_target = share * on_label
    loss = on_target * tl.where(on_label == 0.0, 0.0, (peak - picked) + log_total)
    on_all = on_target
    if SMOOTH:
        loss += per_class * (gap + mass * log_total)
        on_all += per_class * mass
    loss = tl.where(counted, loss, 0.0)
    lse = tl.where(counted & (z_loss != 0.0), peak + log_total, 0.0)
    penalty = z_loss * lse * lse

    tl.store(statistics_ptr + rows * 5, peak, mask=live)
    tl.store(statistics_ptr + rows * 5 + 1, divide(1.0, total), mask=live)
    tl.store(statistics_ptr + rows * 5 + 2, on_target, mask=live)
    tl.store(statistics_ptr + rows * 5 + 3, on_all, mask=live)
    tl.store(statistics_ptr + rows * 5 + 4, 2.0 * z_loss * lse, mask=live)
    if subtotals_ptr is None:
        tl.store(losses_ptr + rows, (loss + penalty).to(losses_ptr.dtype.element_ty), mask=live)
        if tl.program_id(0) == 0:
            _store_divisors(statistics_ptr, height, 1.0, 1.0)
    else:
        subtotals = subtotals_ptr + tl.program_id(0).to(tl.int64) * 4
        tl.store(subtotals, tl.sum(loss))
        tl.store(subtotals + 1, tl.sum(share))
        tl.store(subtotals + 2, tl.sum(penalty))
        tl.store(subtotals + 3, tl.sum(counted.to(tl.float32)))


@triton.jit
def _store_divisors(statistics_ptr, height, of_loss, of_penalty):
    index = tl.arange(0, 8)
    tl.store(statistics_ptr + height * 5 + index, tl.where(index == 0, of_loss, of_penalty), mask=index < 5)


@kernel
def loss_total(
    subtotals_ptr, statistics_ptr, loss_ptr, height: tl.int64, count: tl.int64, mean: tl.int64, ROWS: tl.constexpr
):
    """One program adds up the subtotals in a fixed order, and divides if a mean is wanted."""
    sums = tl.zeros((ROWS, 4), tl.float32)
    kinds = tl.arange(0, 4)
    for first in range(0, count, ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        sums += tl.load(subtotals_ptr + rows * 4 + kinds[None, :], mask=rows < count, other=0.0)
    totals = tl.sum(sums, axis=0)
    of_loss = tl.where(mean != 0, tl.sum(tl.where(kinds == 1, totals, 0.0)), 1.0)
    of_penalty = tl.where(mean != 0, tl.sum(tl.where(kinds == 3, totals, 0.0)), 1.0)
    loss = divide(tl.sum(tl.where(kinds == 0, totals, 0.0)), of_loss)
    loss += divide(tl.sum(tl.where(kinds == 2, totals, 0.0)), of_penalty)
    tl.store(loss_ptr, loss.to(loss_ptr.dtype.element_ty))
    _store_divisors(statistics_ptr, height, of_loss, of_penalty)


@kernel
def loss_backward(
    logits_ptr,
    target_ptr,
    weight_ptr,
    statistics_ptr,
    dloss_ptr,
    dlogits_ptr,
    height: tl.int64,
    width: tl.int64,
    stride: tl.int64,
    weight_stride: tl.int64,
    dloss_stride: tl.int64,
    first_class: tl.int64,
    ignore_index: tl.int64,
    per_class,
    softcap,
    CAP: tl.constexpr,
    SMOOTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VEC: tl.constexpr,
    ENDS: tl.constexpr,
):
    """One tile of the gradient. ENDS go with the first block, and are for logits with no weights."""
    # Last tile first: what the forward pass read last may still be in the cache.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    bulk = bulk_width(width, ENDS)
    blocks = tl.cdiv(bulk, COLUMNS).to(tl.int32)
    rows = row_numbers(program // blocks, ROWS)
    start = (program % blocks).to(tl.int64) * COLUMNS
    live = rows < height
    mask = live & columns_inside(bulk, start, COLUMNS, VEC)
    x = load_block(logits_ptr, rows, stride, start, mask, VEC)
    if ENDS:
        at_ends, in_ends = row_ends(rows, live & (start == 0), width, width)
        ends = load_block(logits_ptr, rows, stride, at_ends, in_ends, 1)
    target = tl.load(target_ptr + rows, mask=live, other=0)
    incoming = tl.load(dloss_ptr + rows * dloss_stride, mask=live, other=0.0).to(tl.float32)
    dloss = divide(incoming, tl.load(statistics_ptr + height * 5))
    dpenalty = incoming / tl.load(statistics_ptr + height * 5 + 1)
    peak = tl.load(statistics_ptr + rows * 5, mask=live, other=0.0)
    scale = tl.load(statistics_ptr + rows * 5 + 1, mask=live, other=0.0)
    on_target = dloss * tl.load(statistics_ptr + rows * 5 + 2, mask=live, other=0.0)
    on_all = dloss * tl.load(statistics_ptr + rows * 5 + 3, mask=live, other=0.0)
    on_all += dpenalty * tl.load(statistics_ptr + rows * 5 + 4, mask=live, other=0.0)

    on_each = dloss * per_class if SMOOTH else 0.0
    if weight_ptr is not None:
        on_each *= load_block(weight_ptr, rows, weight_stride, first_class // VEC * VEC + start, mask, VEC)
    column = target - first_class - start - bulk_start(rows, width, ENDS)
    dx = _gradient(x, column, peak, scale, on_all, on_target, on_each, softcap, logits_ptr, CAP)
    store_block(dlogits_ptr, rows, width, start, mask, tl.where(target == ignore_index, 0.0, dx), VEC)
    if ENDS:
        column = target - first_class - at_ends
        ends = _gradient(ends, column, peak, scale, on_all, on_target, on_each, softcap, logits_ptr, CAP)
        store_block(dlogits_ptr, rows, width, at_ends, in_ends, tl.where(target == ignore_index, 0.0, ends), 1)


@triton.jit
def _gradient(x, column, peak, scale, on_all, on_target, on_each, softcap, like, CAP: tl.constexpr):
    """Of a block of logits, in which the label has that column."""
    if CAP:
        shrunk = _shrink(x, softcap, like)
        x = softcap * shrunk
    column = tl.where((column >= 0) & (column < x.shape[1]), column, -1).to(tl.int32)
    dx = exp(x - peak, like) * scale * on_all - tl.where(tl.arange(0, x.shape[1])[None, :] == column, on_target, 0.0)
    dx -= on_each
    return dx * (1.0 - shrunk * shrunk) if CAP else dx
