"""The gated units, all of the form `a * gate(a) * (b + offset)`.

The gate of GELU's approximation is a sigmoid too, because `(1 + tanh(u / 2)) / 2` is `sigmoid(u)`. PAIRED says that `a`
and `b` are the even and the odd columns of one matrix, and CLAMP that `limit` applies.
"""

import triton
import triton.language as tl

from xpu_core_kernels._lib.kernels import (
    bulk_width,
    columns_inside,
    exp,
    kernel,
    load_block,
    row_ends,
    row_numbers,
    sigmoid,
    store_block,
)

SILU, GELU_TANH, GELU = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
_LINEAR = tl.constexpr(1.5957691216057308)  # 2 * sqrt(2 / pi)
_CUBIC = tl.constexpr(0.07135481627260025)  # 0.044715 times that
_ROOT_OF_HALF = tl.constexpr(0.7071067811865476)
_NORMAL_PEAK = tl.constexpr(0.3989422804014327)  # 1 / sqrt(2 * pi)


@triton.jit
def _locate(height, blocks, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """A program's rows, which of them exist, and its first column."""
    program = tl.program_id(0)
    rows = row_numbers(program // blocks.to(tl.int32), ROWS)
    return rows, rows < height, (program % blocks.to(tl.int32)).to(tl.int64) * COLUMNS


@triton.jit
def _load_both(a_ptr, b_ptr, rows, a_stride, b_stride, start, mask, VEC: tl.constexpr):
    a = load_block(a_ptr, rows, a_stride, start, mask, VEC)
    return a, load_block(b_ptr, rows, b_stride, start, mask, VEC)


@triton.jit
def _load_pairs(base, rows, live, width, stride, start, ROWS: tl.constexpr, COLUMNS: tl.constexpr, VEC: tl.constexpr):
    mask = live & columns_inside(2 * width, 2 * start, 2 * COLUMNS, VEC)
    return tl.split(tl.reshape(load_block(base, rows, stride, 2 * start, mask, VEC), (ROWS, COLUMNS, 2)))


@triton.jit
def _clamped(a, b, limit):
    """NaN stays NaN."""
    return tl.where(a > limit, limit, a), tl.where(b > limit, limit, tl.where(b < -limit, -limit, b))


@triton.jit
def _gate(a, alpha, like, ACTIVATION: tl.constexpr):
    """gate(a), and `a` times its derivative."""
    if ACTIVATION == GELU:
        gate = 0.5 + 0.5 * tl.erf(a * _ROOT_OF_HALF)
        slope = a * _NORMAL_PEAK * exp(-0.5 * a * a, like)
    elif ACTIVATION == GELU_TANH:
        gate, slope = sigmoid(a * (_LINEAR + _CUBIC * a * a), like)
        slope = slope * a * (_LINEAR + 3.0 * _CUBIC * a * a)
    else:
        gate, slope = sigmoid(alpha * a, like)
        slope *= alpha * a
    return gate, slope


@triton.jit
def _product(a, b, limit, alpha, offset, like, ACTIVATION: tl.constexpr, CLAMP: tl.constexpr):
    if CLAMP:
        a, b = _clamped(a, b, limit)
    gate, _ = _gate(a, alpha, like, ACTIVATION)
    return a * gate * (b + offset)


@kernel
def glu_forward(
    a_ptr,
    b_ptr,
    y_ptr,
    height: tl.int64,
    width: tl.int64,
    blocks: tl.int64,
    a_stride: tl.int64,
    b_stride: tl.int64,
    limit,
    alpha,
    offset,
    ACTIVATION: tl.constexpr,
    CLAMP: tl.constexpr,
    PAIRED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VEC: tl.constexpr,
    ENDS: tl.constexpr,
):
    rows, live, start = _locate(height, blocks, ROWS, COLUMNS)
    mask = live & columns_inside(bulk_width(width, ENDS), start, COLUMNS, VEC)
    if PAIRED:
        a, b = _load_pairs(a_ptr, rows, live, width, a_stride, start, ROWS, COLUMNS, VEC)
    else:
        a, b = _load_both(a_ptr, b_ptr, rows, a_stride, b_stride, start, mask, VEC)
    store_block(y_ptr, rows, width, start, mask, _product(a, b, limit, alpha, offset, y_ptr, ACTIVATION, CLAMP), VEC)
    if ENDS:  # noqa: SIM102
        if start == 0:
            at_ends, in_ends = row_ends(rows, live, width, width)
            a_ends, b_ends = _load_both(a_ptr, b_ptr, rows, a_stride, b_stride, at_ends, in_ends, 1)
            y_ends = _product(a_ends, b_ends, limit, alpha, offset, y_ptr, ACTIVATION, CLAMP)
            store_block(y_ptr, rows, width, at_ends, in_ends, y_ends, 1)


@triton.jit
def _gradients(dy, given_a, given_b, limit, alpha, offset, like, ACTIVATION: tl.constexpr, CLAMP: tl.constexpr):
    """Those of `a` and `b`, and the product."""
    a, b = given_a, given_b
    if CLAMP:
        a, b = _clamped(a, b, limit)
    gate, slope = _gate(a, alpha, like, ACTIVATION)
    da, db = dy * (b + offset) * (gate + slope), dy * (a * gate)
    if CLAMP:
        da, db = tl.where(given_a <= limit, da, 0.0), tl.where(tl.abs(given_b) <= limit, db, 0.0)
    return da, db, a * gate * (b + offset)


@triton.jit
def _store_all(da_ptr, db_ptr, y_ptr, rows, width, stride, start, mask, da, db, y, VEC: tl.constexpr):
    store_block(da_ptr, rows, stride, start, mask, da, VEC)
    store_block(db_ptr, rows, stride, start, mask, db, VEC)
    if y_ptr is not None:
        store_block(y_ptr, rows, width, start, mask, y, VEC)


@kernel
def glu_backward(
    dy_ptr,
    a_ptr,
    b_ptr,
    da_ptr,
    db_ptr,
    y_ptr,
    height: tl.int64,
    width: tl.int64,
    blocks: tl.int64,
    dy_stride: tl.int64,
    a_stride: tl.int64,
    b_stride: tl.int64,
    out_stride: tl.int64,
    limit,
    alpha,
    offset,
    ACTIVATION: tl.constexpr,
    CLAMP: tl.constexpr,
    PAIRED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VEC: tl.constexpr,
    ENDS: tl.constexpr,
):
    """`out_stride` is that of both gradients. With `y_ptr`, it gives the forward pass's result again."""
    rows, live, start = _locate(height, blocks, ROWS, COLUMNS)
    mask = live & columns_inside(bulk_width(width, ENDS), start, COLUMNS, VEC)
    dy = load_block(dy_ptr, rows, dy_stride, start, mask, VEC)
    if PAIRED:
        a, b = _load_pairs(a_ptr, rows, live, width, a_stride, start, ROWS, COLUMNS, VEC)
    else:
        a, b = _load_both(a_ptr, b_ptr, rows, a_stride, b_stride, start, mask, VEC)
    da, db, y = _gradients(dy, a, b, limit, alpha, offset, dy_ptr, ACTIVATION, CLAMP)
    _store_all(da_ptr, db_ptr, y_ptr, rows, width, out_stride, start, mask, da, db, y, VEC)
    if ENDS:  # noqa: SIM102
        if start == 0:
            at_ends, in_ends = row_ends(rows, live, width, width)
            dy_ends = load_block(dy_ptr, rows, dy_stride, at_ends, in_ends, 1)
            a_ends, b_ends = _load_both(a_ptr, b_ptr, rows, a_stride, b_stride, at_ends, in_ends, 1)
            da_ends, db_ends, y_ends = _gradients(
                dy_ends, a_ends, b_ends, limit, alpha, offset, dy_ptr, ACTIVATION, CLAMP
            )
            _store_all(da_ptr, db_ptr, y_ptr, rows, width, out_stride, at_ends, in_ends, da_ends, db_ends, y_ends, 1)
