"""Statistics of softmax(logits / temperature), divergences between two such distributions, and their gradients.

Each program takes one block of one row. Rows are padded to whole vectors, so every access is a wide one. An ignored
row is not read: it counts as all zeros.

A summary has eight numbers for some classes of a row. With z the capped logits, s = (z - peak) / temperature and
e = exp(s), they are: the peak, sum(e), sum(e * s), the target's z or else 0, sum(e * e), sum(z), the greatest logit
before the cap, and the bits of its first class. Summaries merge into one of the same form.
"""

# Triton 3.3 goes on compiling what follows a `return` inside an `if`, so the `else` is needed.
# ruff: noqa: RET505

import triton
import triton.language as tl
from triton.language.extra import libdevice

from xpu_core_kernels._lib.kernels import (
    LOWEST,
    NEGATIVE_INFINITY,
    cap_ratio,
    columns_inside,
    divide,
    exp,
    kernel,
    load_block,
    row_max,
    row_sums,
    store_block,
)

FLOOR = tl.constexpr(-1e30)
"""Stands for a log-probability of -inf, which times its probability would be NaN."""
LOGPROB, FORWARD_KL, REVERSE_KL, JSD = (tl.constexpr(kind) for kind in range(4))
_NO_CLASS = tl.constexpr(2**31 - 1)


@triton.jit
def _place(width, COLUMNS: tl.constexpr):
    """This program's row and first column, the columns that exist, and those padded to whole vectors."""
    blocks = tl.cdiv(width, COLUMNS).to(tl.int32)
    start = (tl.program_id(0) % blocks).to(tl.int64) * COLUMNS
    row = (tl.program_id(0) // blocks).to(tl.int64)
    return row, start, columns_inside(width, start, COLUMNS, 1), columns_inside(width + 7, start, COLUMNS, 8)


@triton.jit
def _capped(x, softcap, dtype_ptr, CAP: tl.constexpr):
    return softcap * cap_ratio(x, softcap, dtype_ptr) if CAP else x


@triton.jit
def _shifted(z, peak, sharpness):
    s = (z - peak) * sharpness
    return tl.where(s < FLOOR, FLOOR, s)


@triton.jit
def _column_of(target, first, COLUMNS: tl.constexpr):
    """Marks the class `target` in a block that starts at the class `first`."""
    column = tl.where((target >= first) & (target < first + COLUMNS), target - first, -1).to(tl.int32)
    return tl.arange(0, COLUMNS)[None, :] == column


@triton.jit
def _store_summary(summary, peak, total, moment, picked, squares, plain, best, first_best):
    tl.store(summary, peak)
    tl.store(summary + 1, total)
    tl.store(summary + 2, moment)
    tl.store(summary + 3, picked)
    tl.store(summary + 4, squares)
    tl.store(summary + 5, plain)
    tl.store(summary + 6, best)
    tl.store(summary + 7, first_best.to(tl.float32, bitcast=True))


@kernel
def distribution_scan(
    logits_ptr,
    target_ptr,
    summary_ptr,
    width: tl.int64,
    stride: tl.int64,
    first_class: tl.int64,
    ignore_index: tl.int64,
    sharpness,
    softcap,
    CAP: tl.constexpr,
    MOMENTS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Writes a summary for each block. `sharpness` is 1 / temperature. Without MOMENTS, two of its sums are 0."""
    row, start, inside, padded = _place(width, COLUMNS)
    target = tl.load(target_ptr + row)
    counted = target != ignore_index
    x = tl.where(inside, load_block(logits_ptr, row, stride, start, padded & counted, 8), NEGATIVE_INFINITY)
    best = row_max(x)
    columns = tl.reshape(tl.where(x < best, _NO_CLASS, tl.arange(0, COLUMNS)[None, :]), (COLUMNS,))
    first_best = tl.min(columns, 0) + (first_class + start).to(tl.int32)

    z = _capped(x, softcap, logits_ptr, CAP)
    peak = tl.maximum(_capped(best, softcap, logits_ptr, CAP), LOWEST)
    s = tl.where(inside, _shifted(z, peak, sharpness), FLOOR)
    e = exp(s, logits_ptr)
    total, moment = row_sums(e, e * s)
    squares, plain = 0.0, 0.0
    if MOMENTS:
        squares, plain = row_sums(e * e, tl.where(inside, z, 0.0))

    column = target - first_class
    here = counted & (column >= start) & (column < tl.minimum(start + COLUMNS, width))
    picked = tl.load(logits_ptr + row * stride + column, mask=here, other=0.0).to(tl.float32)
    picked = _capped(picked, softcap, logits_ptr, CAP)
    summary = summary_ptr + tl.program_id(0).to(tl.int64) * 8
    _store_summary(summary, peak, total, moment, picked, squares, plain, best, first_best)


@kernel
def distribution_merge(pieces_ptr, summary_ptr, pieces: tl.int64, sharpness, PIECES: tl.constexpr):
    """Each program merges the summaries of one row."""
    row = tl.program_id(0).to(tl.int64)
    index = tl.arange(0, PIECES)
    peaks = tl.full((PIECES,), LOWEST, tl.float32)
    bests = tl.full((PIECES,), NEGATIVE_INFINITY, tl.float32)
    for first in range(0, pieces, PIECES):
        piece, mask = pieces_ptr + (row * pieces + first + index) * 8, first + index < pieces
        peaks = tl.maximum(peaks, tl.load(piece, mask=mask, other=LOWEST))
        bests = tl.maximum(bests, tl.load(piece + 6, mask=mask, other=NEGATIVE_INFINITY))
    peak, best = tl.max(peaks, 0), tl.max(bests, 0)

    totals = tl.zeros((PIECES,), tl.float32)
    moments, picks, squares, plains = totals, totals, totals, totals
    classes = tl.full((PIECES,), _NO_CLASS, tl.int32)
    for first in range(0, pieces, PIECES):
        piece, mask = pieces_ptr + (row * pieces + first + index) * 8, first + index < pieces
        gap = _shifted(tl.load(piece, mask=mask, other=LOWEST), peak, sharpness)
        share, total = libdevice.exp(gap), tl.load(piece + 1, mask=mask, other=0.0)
        totals += share * total
        moments += share * (tl.load(piece + 2, mask=mask, other=0.0) + gap * total)
        picks += tl.load(piece + 3, mask=mask, other=0.0)
        squares += share * share * tl.load(piece + 4, mask=mask, other=0.0)
        plains += tl.load(piece + 5, mask=mask, other=0.0)
        is_less = ~mask | (tl.load(piece + 6, mask=mask, other=0.0) < best)
        first_best = tl.load(piece + 7, mask=mask, other=0.0).to(tl.int32, bitcast=True)
        classes = tl.minimum(classes, tl.where(is_less, _NO_CLASS, first_best))
    _store_summary(
        summary_ptr + row * 8,
        peak,
        tl.sum(totals, 0),
        tl.sum(moments, 0),
        tl.sum(picks, 0),
        tl.sum(squares, 0),
        tl.sum(plains, 0),
        best,
        tl.min(classes, 0),
    )


@triton.jit
def _probabilities(x, summary, sharpness, softcap, dtype_ptr, CAP: tl.constexpr):
    """The probabilities of a block of logits, with their s and the row's sum(e)."""
    s = _shifted(_capped(x, softcap, dtype_ptr, CAP), tl.load(summary), sharpness)
    total = tl.load(summary + 1)
    return exp(s, dtype_ptr) * divide(1.0, total), s, total


@triton.jit
def _log_ratios(s, total, teacher_s, teacher_total, beta, rest, dtype_ptr, KIND: tl.constexpr):
    """log(p / m) and log(q / m), for the student's p and the teacher's q.

    m is p for FORWARD_KL, q for REVERSE_KL, and `rest * p + beta * q` for JSD.
    """
    gap = (s - teacher_s) - libdevice.log(divide(total, teacher_total))
    if KIND == FORWARD_KL:
        return tl.zeros_like(gap), -gap
    elif KIND == REVERSE_KL:
        return gap, tl.zeros_like(gap)
    else:
        # m is taken over the distribution that gives the most to it, so that nothing overflows or cancels.
        is_q = gap < tl.log(beta / rest)
        ratio, share = exp(tl.where(is_q, gap, -gap), dtype_ptr), tl.where(is_q, rest, beta)
        excess = share * (ratio - 1.0)
        mixture = tl.where(excess > -0.5, 1.0 + excess, tl.where(is_q, beta, rest) + share * ratio)
        of_most = -tl.log(mixture) - tl.where(excess > -0.5, excess - (mixture - 1.0), 0.0)  # rounding error
        return of_most + tl.where(is_q, gap, 0.0), of_most - tl.where(is_q, 0.0, gap)


@kernel
def divergence_scan(
    logits_ptr,
    teacher_ptr,
    target_ptr,
    summary_ptr,
    teacher_summary_ptr,
    terms_ptr,
    width: tl.int64,
    stride: tl.int64,
    ignore_index: tl.int64,
    sharpness,
    softcap,
    teacher_sharpness,
    teacher_softcap,
    beta,
    rest,
    KIND: tl.constexpr,
    CAP: tl.constexpr,
    TEACHER_CAP: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Writes each block's part of KL(p || m) and of KL(q || m)."""
    row, start, inside, padded = _place(width, COLUMNS)
    read = padded & (tl.load(target_ptr + row) != ignore_index)
    x = load_block(logits_ptr, row, stride, start, read, 8)
    y = load_block(teacher_ptr, row, stride, start, read, 8)
    p, s, total = _probabilities(x, summary_ptr + row * 8, sharpness, softcap, logits_ptr, CAP)
    q, teacher_s, teacher_total = _probabilities(
        y, teacher_summary_ptr + row * 8, teacher_sharpness, teacher_softcap, teacher_ptr, TEACHER_CAP
    )
    of_p, of_q = _log_ratios(s, total, teacher_s, teacher_total, beta, rest, logits_ptr, KIND)
    from_p, from_q = row_sums(tl.where(inside, p * of_p, 0.0), tl.where(inside, q * of_q, 0.0))
    terms = terms_ptr + tl.program_id(0).to(tl.int64) * 2
    tl.store(terms, from_p)
    tl.store(terms + 1, from_q)


@kernel
def distribution_backward(
    logits_ptr,
    teacher_ptr,
    target_ptr,
    summary_ptr,
    teacher_summary_ptr,
    terms_ptr,
    dvalue_ptr,
    dentropy_ptr,
    width: tl.int64,
    stride: tl.int64,
    first_class: tl.int64,
    classes: tl.int64,
    ignore_index: tl.int64,
    sharpness,
    softcap,
    teacher_sharpness,
    teacher_softcap,
    beta,
    rest,
    KIND: tl.constexpr,
    CAP: tl.constexpr,
    TEACHER_CAP: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Replaces the logits by their gradient. `terms` are whole rows' here."""
    row, start, _, padded = _place(width, COLUMNS)
    target = tl.load(target_ptr + row)
    counted = target != ignore_index
    x = load_block(logits_ptr, row, stride, start, padded & counted, 8)
    p, s, total = _probabilities(x, summary_ptr + row * 8, sharpness, softcap, logits_ptr, CAP)
    dvalue = tl.load(dvalue_ptr + row) * sharpness
    if KIND == LOGPROB:
        dvalue = tl.where((target >= 0) & (target < classes), dvalue, float("nan"))
        dz = dvalue * (tl.where(_column_of(target, first_class + start, COLUMNS), 1.0, 0.0) - p)
    else:
        y = load_block(teacher_ptr, row, stride, start, padded & counted, 8)
        q, teacher_s, teacher_total = _probabilities(
            y, teacher_summary_ptr + row * 8, teacher_sharpness, teacher_softcap, teacher_ptr, TEACHER_CAP
        )
        if KIND == FORWARD_KL:
            dz = dvalue * (p - q)
        else:
            of_p = _log_ratios(s, total, teacher_s, teacher_total, beta, rest, logits_ptr, KIND)[0]
            dz = (dvalue * rest) * p * (of_p - tl.load(terms_ptr + row * 2))
    if dentropy_ptr is not None:
        dentropy = tl.load(dentropy_ptr + row) * sharpness
        dz -= dentropy * p * (s - divide(tl.load(summary_ptr + row * 8 + 2), total))
    if CAP:
        ratio = cap_ratio(x, softcap, logits_ptr)
        dz *= 1.0 - ratio * ratio
    store_block(logits_ptr, row, stride, start, padded, tl.where(counted, dz, 0.0), 8)
