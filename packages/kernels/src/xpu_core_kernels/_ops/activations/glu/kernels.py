"""The gated units, all of the form `a * gate(a) * (b + offset)`.

PAIRED says that `a` and `b` are the even and the odd columns of one matrix, and CLAMP that `limit` applies.
"""

# A tuple of blocks grows from an empty one, which Triton lets nothing annotate.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from xpu_core_kernels._lib.activations import gate_and_slope
from xpu_core_kernels._lib.kernels import (
    bulk_width,
    columns_inside,
    kernel,
    load_block,
    row_ends,
    row_numbers,
    store_block,
)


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
    """`a` and `b` from a matrix in which they alternate.

    A lane loads the pairs of its 8 results as two vectors, so that no value has to move between lanes.
    """
    index, halves = tl.arange(0, COLUMNS)[None, :], ()
    mask = live & columns_inside(width, start, COLUMNS, VEC)
    for half in tl.static_range(2):
        columns = tl.max_contiguous(tl.multiple_of(index // 8 * 16 + half * 8 + index % 8, (1, 8)), (1, 8))
        block = tl.load(base + 2 * start + rows * stride // 8 * 8 + columns, mask=mask, other=0.0)
        halves += (tl.reshape(block.to(tl.float32), (ROWS, COLUMNS // 8, 4, 2)),)
    a, b = tl.split(tl.permute(tl.join(halves[0], halves[1]), (0, 1, 4, 2, 3)))
    return tl.reshape(a, (ROWS, COLUMNS)), tl.reshape(b, (ROWS, COLUMNS))


@triton.jit
def _clamped(a, b, limit):
    """Clamp `a` from above and `b` on both sides. Unlike with `tl.minimum`, NaN stays NaN."""
    return tl.where(a > limit, limit, a), tl.where(b > limit, limit, tl.where(b < -limit, -limit, b))


@triton.jit
def _product(a, b, limit, alpha, offset, dtype_ptr, ACTIVATION: tl.constexpr, CLAMP: tl.constexpr):
    if CLAMP:
        a, b = _clamped(a, b, limit)
    gate, _ = gate_and_slope(a, dtype_ptr, ACTIVATION, alpha)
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
def _gradients(dy, given_a, given_b, limit, alpha, offset, dtype_ptr, ACTIVATION: tl.constexpr, CLAMP: tl.constexpr):
    """The gradients of `a` and `b`, and the forward pass's product."""
    a, b = given_a, given_b
    if CLAMP:
        a, b = _clamped(a, b, limit)
    gate, slope = gate_and_slope(a, dtype_ptr, ACTIVATION, alpha)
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
