"""Cross entropy over logits that may come in chunks of classes.

`loss_scan` sums up pieces of rows, `loss_merge` joins each row's pieces and reduces over the rows, and `loss_backward`
gives a chunk's gradient. A row's maximum and its sum of exponentials are kept apart, since their log-sum-exp would
round away the digits of large logits.

A row's loss is `on_label` times its label's term, plus (with SMOOTH) `per_class` times every class's. Class
probabilities are the case of 0 and 1, with a row of class weights for each row of logits.

A piece of a summary is three vectors with a number for each row: the maximum m, sum(exp(x - m)), and the label's x or
else 0. SMOOTH adds sum(w * (m - x)) and sum(w). `statistics` is such a piece for whole rows, and then the two numbers
that the loss and the z-loss were divided by.
"""

# Triton 3.3 goes on compiling what follows a `return` inside an `if`, so the `else` is needed.
# A tuple of blocks grows from an empty one, which Triton lets nothing annotate.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl
from triton.language.extra import libdevice

from xpu_core_kernels._lib.kernels import (
    LOWEST,
    NEGATIVE_INFINITY,
    block_inside,
    blocks_max,
    bulk_start,
    bulk_width,
    cap_ratio,
    columns_inside,
    divide,
    exp,
    kernel,
    load_block,
    load_row,
    per_row,
    row_ends,
    row_max,
    row_numbers,
    row_sum,
    row_sums,
    store_block,
)


@triton.jit
def _capped(x, mask, softcap, dtype_ptr, CAP: tl.constexpr):
    return tl.where(mask, softcap * cap_ratio(x, softcap, dtype_ptr), NEGATIVE_INFINITY) if CAP else x


@triton.jit
def _load_capped(logits_ptr, rows, stride, start, mask, softcap, CAP: tl.constexpr, VEC: tl.constexpr):
    x = load_block(logits_ptr, rows, stride, start, mask, VEC, NEGATIVE_INFINITY)
    return _capped(x, mask, softcap, logits_ptr, CAP)


@triton.jit
def _piece_at(summary_ptr, piece, height, SMOOTH: tl.constexpr):
    return summary_ptr + piece * height * (5 if SMOOTH else 3)


@triton.jit
def _load_piece(pointers, height, live, SMOOTH: tl.constexpr):
    """Load a piece of a summary. Outside `live`, the values are those of a piece with no classes."""
    peak = tl.load(pointers, mask=live, other=LOWEST)
    total = tl.load(pointers + height, mask=live, other=0.0)
    picked = tl.load(pointers + 2 * height, mask=live, other=0.0)
    gap = tl.load(pointers + 3 * height, mask=live, other=0.0) if SMOOTH else 0.0
    mass = tl.load(pointers + 4 * height, mask=live, other=0.0) if SMOOTH else 0.0
    return peak, total, picked, gap, mass


@triton.jit
def _store_piece(pointers, height, live, peak, total, picked, gap, mass, SMOOTH: tl.constexpr):
    tl.store(pointers, peak, mask=live)
    tl.store(pointers + height, total, mask=live)
    tl.store(pointers + 2 * height, picked, mask=live)
    if SMOOTH:
        tl.store(pointers + 3 * height, gap, mask=live)
        tl.store(pointers + 4 * height, mass, mask=live)


@triton.jit
def _share(target, live, class_weight_ptr, classes, ignore_index):
    """Whether a row counts, and its label's weight. A label out of range makes that NaN, and so loss and gradient."""
    counted = live & (target != ignore_index)
    valid = counted & (target >= 0) & (target < classes)
    if class_weight_ptr is None:
        share = tl.where(valid, 1.0, float("nan"))
    else:
        share = tl.load(class_weight_ptr + target, mask=valid, other=float("nan"))
    return counted, tl.where(counted, share, 0.0)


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
    BLOCKS: tl.constexpr,
    STAGES: tl.constexpr,
    VEC: tl.constexpr,
    ENDS: tl.constexpr,
):
    """Each program takes `span` blocks of columns, or with BLOCKS whole rows, and writes their piece of the summary.

    ENDS go to the first piece, and are for logits with no weights. BLOCKS are not for SMOOTH.
    """
    if BLOCKS > 0:
        piece, begin, end = 0, 0, width
        rows = row_numbers(tl.program_id(0), ROWS)
    else:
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

    here = live & (column >= begin) & (column < end)
    gap, mass = 0.0, 0.0
    if BLOCKS > 0:
        raw, blocks = load_row(logits_ptr, rows, stride, 0, live, bulk, BLOCKS, COLUMNS, VEC, NEGATIVE_INFINITY), ()
        picked = tl.load(logits_ptr + rows * stride + column, mask=here, other=0.0).to(tl.float32)
        for index in tl.static_range(BLOCKS):
            inside = block_inside(bulk, index, BLOCKS, COLUMNS, VEC)
            blocks += (_capped(raw[index].to(tl.float32), inside, softcap, logits_ptr, CAP),)
        peak = tl.maximum(blocks_max(blocks, BLOCKS), LOWEST)
        totals = exp(blocks[0] - peak, logits_ptr)
        for index in tl.static_range(1, BLOCKS):
            totals += exp(blocks[index] - peak, logits_ptr)
    else:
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
                gaps += tl.where(peak > LOWEST, higher - peak, 0.0) * masses + tl.where(
                    mask, weight * (higher - x), 0.0
                )
                masses += weight
            peak = higher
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
        picked = softcap * cap_ratio(picked, softcap, logits_ptr)
    pointers = _piece_at(summary_ptr, first_piece + piece, height, SMOOTH) + rows
    _store_piece(pointers, height, live, peak, total, picked, gap, mass, SMOOTH)


@triton.jit
def _join(summary_ptr, rows, height, pieces, SMOOTH: tl.constexpr, PIECES: tl.constexpr):
    """Merge the pieces of `rows` into the values of a single piece."""
    peak = tl.full(rows.shape, LOWEST, tl.float32)
    total = tl.zeros(rows.shape, tl.float32)
    picked = tl.zeros(rows.shape, tl.float32)
    gap = tl.zeros(rows.shape, tl.float32)
    mass = tl.zeros(rows.shape, tl.float32)
    for first in range(0, pieces, PIECES):
        piece = first + tl.arange(0, PIECES)[None, :]
        mask = (rows < height) & (piece < pieces)
        summary = _piece_at(summary_ptr, piece, height, SMOOTH) + rows
        peaks, totals, picks, gaps, masses = _load_piece(summary, height, mask, SMOOTH)
        picked += row_sum(picks)
        higher = tl.maximum(peak, row_max(peaks))
        total = total * libdevice.exp(peak - higher) + row_sum(totals * libdevice.exp(peaks - higher))
        if SMOOTH:
            gaps += tl.where(mask, higher - peaks, 0.0) * masses
            gap += tl.where(peak > LOWEST, higher - peak, 0.0) * mass + row_sum(gaps)
            mass += row_sum(masses)
        peak = higher
    return peak, total, picked, gap, mass


@triton.jit
def _add_fours(a, b, c, d, other_a, other_b, other_c, other_d):
    return a + other_a, b + other_b, c + other_c, d + other_d


@triton.jit
def _four_sums(a, b, c, d):
    """The sums of four columns. They are reduced together, so that the warps synchronise once."""
    a, b, c, d = tl.reduce((a, b, c, d), 0, _add_fours)
    return tl.sum(a, 0), tl.sum(b, 0), tl.sum(c, 0), tl.sum(d, 0)


@triton.jit
def _add_subtotals(subtotals_ptr, count, SIZE: tl.constexpr):
    losses, shares = tl.zeros((SIZE, 1), tl.float32), tl.zeros((SIZE, 1), tl.float32)
    penalties, counts = tl.zeros((SIZE, 1), tl.float32), tl.zeros((SIZE, 1), tl.float32)
    for first in range(0, count, SIZE):
        index = first + tl.arange(0, SIZE)[:, None]
        losses += tl.load(subtotals_ptr + index, mask=index < count, other=0.0)
        shares += tl.load(subtotals_ptr + count + index, mask=index < count, other=0.0)
        penalties += tl.load(subtotals_ptr + 2 * count + index, mask=index < count, other=0.0)
        counts += tl.load(subtotals_ptr + 3 * count + index, mask=index < count, other=0.0)
    return _four_sums(losses, shares, penalties, counts)


@kernel
def loss_merge(
    summary_ptr,
    target_ptr,
    class_weight_ptr,
    statistics_ptr,
    loss_ptr,
    subtotals_ptr,
    height: tl.int64,
    classes: tl.int64,
    pieces: tl.int64,
    ignore_index: tl.int64,
    mean: tl.int64,
    subtotals: tl.int64,
    on_label,
    per_class,
    z_loss,
    SMOOTH: tl.constexpr,
    ROWS: tl.constexpr,
    PIECES: tl.constexpr,
):
    """Completes the statistics, and writes each row's loss, or with `subtotals_ptr` their sum or mean.

    Without a summary, the statistics are its only piece. A lone program finishes the sum. Several leave subtotals,
    which a second launch of one program adds up in a fixed order, given their number.
    """
    program, programs = tl.program_id(0), tl.num_programs(0)
    loss, share, penalty, count = 0.0, 0.0, 0.0, 0.0
    if subtotals == 0:
        rows = row_numbers(program, ROWS)
        live = rows < height
        target = tl.load(target_ptr + rows, mask=live, other=0)
        if summary_ptr is None:
            peak, total, picked, gap, mass = _load_piece(statistics_ptr + rows, height, live, SMOOTH)
        else:
            peak, total, picked, gap, mass = _join(summary_ptr, rows, height, pieces, SMOOTH, PIECES)
            _store_piece(statistics_ptr + rows, height, live, peak, total, picked, gap, mass, SMOOTH)
        counted, shares = _share(target, live, class_weight_ptr, classes, ignore_index)
        log_total = libdevice.log(total)
        losses = shares * on_label * tl.where(on_label == 0.0, 0.0, (peak - picked) + log_total)
        if SMOOTH:
            losses += per_class * (gap + mass * log_total)
        losses = tl.where(counted, losses, 0.0)
        lse = tl.where(counted & (z_loss != 0.0), peak + log_total, 0.0)
        penalties = z_loss * lse * lse
        if subtotals_ptr is None:
            tl.store(loss_ptr + rows, (losses + penalties).to(loss_ptr.dtype.element_ty), mask=live)
        else:
            loss, share, penalty, count = _four_sums(losses, shares, penalties, counted.to(tl.float32))
    elif subtotals_ptr is not None:
        loss, share, penalty, count = _add_subtotals(subtotals_ptr, subtotals, ROWS * PIECES)

    divisors_ptr = _piece_at(statistics_ptr, 1, height, SMOOTH)
    if subtotals_ptr is None:
        tl.store(divisors_ptr + tl.arange(0, 2), 1.0, mask=program == 0)
    elif programs == 1:
        share, count = tl.where(mean != 0, share, 1.0), tl.where(mean != 0, count, 1.0)
        tl.store(loss_ptr, (divide(loss, share) + divide(penalty, count)).to(loss_ptr.dtype.element_ty))
        tl.store(divisors_ptr, share)
        tl.store(divisors_ptr + 1, count)
    else:
        tl.store(subtotals_ptr + program, loss)
        tl.store(subtotals_ptr + programs + program, share)
        tl.store(subtotals_ptr + 2 * programs + program, penalty)
        tl.store(subtotals_ptr + 3 * programs + program, count)


@kernel
def loss_backward(
    logits_ptr,
    target_ptr,
    class_weight_ptr,
    weight_ptr,
    statistics_ptr,
    dloss_ptr,
    dlogits_ptr,
    height: tl.int64,
    width: tl.int64,
    stride: tl.int64,
    weight_stride: tl.int64,
    dloss_stride: tl.int64,
    classes: tl.int64,
    first_class: tl.int64,
    ignore_index: tl.int64,
    on_label,
    per_class,
    softcap,
    z_loss,
    CAP: tl.constexpr,
    SMOOTH: tl.constexpr,
    Z_LOSS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCKS: tl.constexpr,
    VEC: tl.constexpr,
    ENDS: tl.constexpr,
):
    """One tile of the gradient. ENDS go with a row's first tile, and are for logits with no weights."""
    # Last tile first: what the forward pass read last may still be in the cache.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    bulk = bulk_width(width, ENDS)
    COUNT: tl.constexpr = BLOCKS if BLOCKS > 0 else 1
    if BLOCKS > 0:
        rows, start = row_numbers(program, ROWS), 0
    else:
        tiles = tl.cdiv(bulk, COLUMNS).to(tl.int32)
        rows, start = row_numbers(program // tiles, ROWS), (program % tiles).to(tl.int64) * COLUMNS
    live = rows < height
    blocks = load_row(logits_ptr, rows, stride, start, live, bulk - start, COUNT, COLUMNS, VEC)
    if ENDS:
        at_ends, in_ends = row_ends(rows, live & (start == 0), width, width)
        ends = load_block(logits_ptr, rows, stride, at_ends, in_ends, 1)
    target = tl.load(target_ptr + rows, mask=live, other=0)
    incoming = tl.load(dloss_ptr + rows * dloss_stride, mask=live, other=0.0).to(tl.float32)
    divisors_ptr = _piece_at(statistics_ptr, 1, height, SMOOTH)
    dloss = divide(incoming, tl.load(divisors_ptr))
    peak = tl.load(statistics_ptr + rows, mask=live, other=0.0)
    total = tl.load(statistics_ptr + height + rows, mask=live, other=1.0)
    counted, share = _share(target, live, class_weight_ptr, classes, ignore_index)
    on_target, on_each = dloss * (share * on_label), dloss * per_class if SMOOTH else 0.0
    on_all = on_target
    if SMOOTH:
        on_all = dloss * (share * on_label + per_class * tl.load(statistics_ptr + 4 * height + rows, live, 0.0))
    if Z_LOSS:
        on_all += incoming / tl.load(divisors_ptr + 1) * (2.0 * z_loss * (peak + libdevice.log(total)))
    scale = divide(1.0, total)

    column = _near(target - first_class - start - bulk_start(rows, width, ENDS), COUNT * COLUMNS)
    for index in tl.static_range(COUNT):
        at, mask = start + index * COLUMNS, live & block_inside(bulk - start, index, COUNT, COLUMNS, VEC)
        on_these = on_each
        if weight_ptr is not None:
            on_these *= load_block(weight_ptr, rows, weight_stride, first_class // VEC * VEC + at, mask, VEC)
        x = blocks[index].to(tl.float32)
        dx = _gradient(x, column - index * COLUMNS, peak, scale, on_all, on_target, on_these, softcap, logits_ptr, CAP)
        store_block(dlogits_ptr, rows, width, at, mask, tl.where(counted, dx, 0.0), VEC)
    if ENDS:
        column = _near(target - first_class - at_ends, 16)
        ends = _gradient(ends, column, peak, scale, on_all, on_target, on_each, softcap, logits_ptr, CAP)
        store_block(dlogits_ptr, rows, width, at_ends, in_ends, tl.where(counted, ends, 0.0), 1)


@triton.jit
def _near(column, COLUMNS: tl.constexpr):
    """`column` in 32 bits, or -1 if it is not among that many."""
    return tl.where((column >= 0) & (column < COLUMNS), column, -1).to(tl.int32)


@triton.jit
def _gradient(x, column, peak, scale, on_all, on_target, on_each, softcap, dtype_ptr, CAP: tl.constexpr):
    """The gradient of a block of logits, in which the label is at `column`."""
    if CAP:
        ratio = cap_ratio(x, softcap, dtype_ptr)
        x = softcap * ratio
    dx = exp(x - peak, dtype_ptr) * scale * on_all - tl.where(
        tl.arange(0, x.shape[1])[None, :] == column, on_target, 0.0
    )
    dx -= on_each
    return dx * (1.0 - ratio * ratio) if CAP else dx
