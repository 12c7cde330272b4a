"""Cross entropy over logits that may come in chunks of classes.

`loss_scan` sums up one chunk, `loss_merge` joins the chunks, and `loss_backward` gives one chunk's gradient. A row's
maximum and the logarithm of its sum are kept apart, since adding them would round away the digits of large logits.
"""

# Triton 3.3 goes on compiling what follows a `return` inside an `if`, so the `else` is needed.
# ruff: noqa: RET505

import triton
import triton.language as tl
from triton.language.extra import libdevice

from .common import (
    LOWEST,
    addresses,
    columns_inside,
    divide,
    exp,
    kernel,
    load_block,
    load_vector,
    row_max,
    row_numbers,
    row_sum,
    row_sums,
    rows_from,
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


@kernel
def loss_scan(
    logits_ptr,
    target_ptr,
    weight_ptr,
    summary_ptr,
    height: tl.int64,
    width: tl.int64,
    stride: tl.int64,
    first_class: tl.int64,
    chunk: tl.int64,
    softcap,
    CAP: tl.constexpr,
    SMOOTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VEC: tl.constexpr,
):
    """Writes `summary[chunk, row]`: the maximum m, sum(exp(x - m)), the target's x, sum(w * (m - x)) and sum(w)."""
    rows = row_numbers(tl.program_id(0), ROWS)
    peak = tl.full((ROWS, 1), LOWEST, tl.float32)
    totals = tl.zeros((ROWS, COLUMNS), tl.float32)
    gaps = tl.zeros((ROWS, COLUMNS), tl.float32)
    masses = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, width, COLUMNS):
        mask = (rows < height) & columns_inside(width, start, COLUMNS, VEC)
        pointers = addresses(logits_ptr, rows, stride, start, COLUMNS, VEC)
        x = tl.load(pointers, mask=mask, other=float("-inf")).to(tl.float32)
        if CAP:
            x = tl.where(mask, softcap * _shrink(x, softcap, logits_ptr), float("-inf"))
        higher = tl.maximum(peak, row_max(x))
        totals = totals * exp(peak - higher, logits_ptr) + exp(x - higher, logits_ptr)
        if SMOOTH:
            if weight_ptr is None:
                weight = tl.where(mask, 1.0, 0.0)
            else:
                weight = load_vector(weight_ptr, first_class // VEC * VEC + start, mask)
            gaps += tl.where(peak > LOWEST, higher - peak, 0.0) * masses + tl.where(mask, weight * (higher - x), 0.0)
            masses += weight
        peak = higher

    live = rows < height
    column = tl.load(target_ptr + rows, mask=live, other=-1) - first_class
    here = live & (column >= 0) & (column < width)
    picked = tl.load(logits_ptr + rows * stride + column, mask=here, other=0.0).to(tl.float32)
    if CAP:
        picked = softcap * _shrink(picked, softcap, logits_ptr)
    summary = summary_ptr + (chunk * height + rows) * 5
    tl.store(summary, peak, mask=live)
    tl.store(summary + 1, row_sum(totals), mask=live)
    tl.store(summary + 2, picked, mask=live)
    if SMOOTH:
        gap, mass = row_sums(gaps, masses)
        tl.store(summary + 3, gap, mask=live)
        tl.store(summary + 4, mass, mask=live)


@kernel
def loss_merge(
    summary_ptr,
    target_ptr,
    weight_ptr,
    loss_ptr,
    lse_ptr,
    share_ptr,
    statistics_ptr,
    height: tl.int64,
    classes: tl.int64,
    chunks: tl.int64,
    ignore_index: tl.int64,
    smoothing,
    SMOOTH: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Writes each row's loss, log-sum-exp, share in a mean, and the four statistics that `loss_backward` reads.

    A label out of range makes the row's loss and gradient NaN.
    """
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = rows < height
    peak = tl.full((ROWS,), LOWEST, tl.float32)
    for chunk in range(chunks):
        peak = tl.maximum(peak, tl.load(summary_ptr + (chunk * height + rows) * 5, mask=live, other=0.0))
    total = tl.zeros((ROWS,), tl.float32)
    picked = tl.zeros((ROWS,), tl.float32)
    gap = tl.zeros((ROWS,), tl.float32)
    mass = tl.zeros((ROWS,), tl.float32)
    for chunk in range(chunks):
        summary = summary_ptr + (chunk * height + rows) * 5
        below = peak - tl.load(summary, mask=live, other=0.0)
        total += tl.load(summary + 1, mask=live, other=0.0) * libdevice.exp(-below)
        picked += tl.load(summary + 2, mask=live, other=0.0)
        if SMOOTH:
            chunk_mass = tl.load(summary + 4, mask=live, other=0.0)
            gap += tl.load(summary + 3, mask=live, other=0.0) + below * chunk_mass
            mass += chunk_mass

    target = tl.load(target_ptr + rows, mask=live, other=0)
    counted = live & (target != ignore_index)
    valid = counted & (target >= 0) & (target < classes)
    if weight_ptr is None:
        share = tl.where(valid, 1.0, float("nan"))
    else:
        share = tl.load(weight_ptr + target, mask=valid, other=float("nan"))
    share = tl.where(counted, share, 0.0)
    log_total = libdevice.log(total)
    on_target = share * (1.0 - smoothing)
    loss = on_target * ((peak - picked) + log_total)
    on_all = on_target
    if SMOOTH:
        per_class = divide(smoothing, classes.to(tl.float32))
        loss += per_class * (gap + mass * log_total)
        on_all += per_class * mass
    tl.store(loss_ptr + rows, tl.where(counted, loss, 0.0), mask=live)
    tl.store(lse_ptr + rows, tl.where(counted, peak + log_total, 0.0), mask=live)
    tl.store(share_ptr + rows, share, mask=live)
    tl.store(statistics_ptr + rows * 4, peak, mask=live)
    tl.store(statistics_ptr + rows * 4 + 1, divide(1.0, total), mask=live)
    tl.store(statistics_ptr + rows * 4 + 2, on_target, mask=live)
    tl.store(statistics_ptr + rows * 4 + 3, on_all, mask=live)


@kernel
def loss_backward(
    logits_ptr,
    target_ptr,
    weight_ptr,
    statistics_ptr,
    dloss_ptr,
    dlse_ptr,
    dlogits_ptr,
    height: tl.int64,
    width: tl.int64,
    stride: tl.int64,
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
):
    """One tile of the gradient. `per_class` is the label smoothing over the number of classes."""
    blocks = tl.cdiv(width, COLUMNS).to(tl.int32)
    rows = rows_from((tl.program_id(0) // blocks).to(tl.int64) * ROWS, ROWS)
    start = (tl.program_id(0) % blocks).to(tl.int64) * COLUMNS
    live = rows < height
    mask = live & columns_inside(width, start, COLUMNS, VEC)
    x = load_block(logits_ptr, rows, stride, start, mask, VEC)
    target = tl.load(target_ptr + rows, mask=live, other=0)
    dloss = tl.load(dloss_ptr + rows * dloss_stride, mask=live, other=0.0)
    peak = tl.load(statistics_ptr + rows * 4, mask=live, other=0.0)
    scale = tl.load(statistics_ptr + rows * 4 + 1, mask=live, other=0.0)
    on_target = dloss * tl.load(statistics_ptr + rows * 4 + 2, mask=live, other=0.0)
    on_all = dloss * tl.load(statistics_ptr + rows * 4 + 3, mask=live, other=0.0)
    if dlse_ptr is not None:
        on_all += tl.load(dlse_ptr + rows, mask=live, other=0.0)

    if CAP:
        shrunk = _shrink(x, softcap, logits_ptr)
        x = softcap * shrunk
    column = target - first_class - start
    column = tl.where((column >= 0) & (column < COLUMNS), column, -1).to(tl.int32)
    dx = exp(x - peak, logits_ptr) * scale * on_all
    dx -= tl.where(tl.arange(0, COLUMNS)[None, :] == column, on_target, 0.0)
    if SMOOTH:
        if weight_ptr is None:
            dx -= dloss * per_class
        else:
            dx -= dloss * per_class * load_vector(weight_ptr, first_class // VEC * VEC + start, mask)
    if CAP:
        dx *= 1.0 - shrunk * shrunk
    store_block(dlogits_ptr, rows, width, start, mask, tl.where(target == ignore_index, 0.0, dx), VEC)
