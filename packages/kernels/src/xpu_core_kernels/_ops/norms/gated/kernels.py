"""RMSNorm of each group of a row, with a SiLU gate before the norm or after it.

A block is one group of several rows. It is addressed by the offsets at which they start, as rows with a stride of 1. A
group that fits a tile (WHOLE) is read once in each direction, and a wider one twice. NORM_FIRST says that the gate
comes after the norm.

With ENDS, a block is of one row. The weight then comes as the eight rows of `shifted_copies`, so that
one of them is aligned with the bulk of any group.
"""

import triton
import triton.language as tl

from xpu_core_kernels._lib.activations import SILU, gate_and_slope
from xpu_core_kernels._lib.kernels import (
    bulk_start,
    bulk_width,
    columns_inside,
    divide,
    kernel,
    last_block,
    load_block,
    load_vector,
    row_ends,
    row_numbers,
    row_sum,
    row_sums,
    rows_from,
    rsqrt,
    store_block,
)
from xpu_core_kernels._ops.norms.kernels import padded_stride


@triton.jit
def _load_weight(weight_ptr, start, mask):
    return 1.0 if weight_ptr is None else load_vector(weight_ptr, start, mask)


@triton.jit
def _weight_of_bulk(column, at, width, VEC: tl.constexpr, ENDS: tl.constexpr):
    """Where the weight starts for the bulk of groups that start at `column` of their rows, and `at` in the matrix."""
    column += bulk_start(at, 1, ENDS)
    return column // VEC * VEC + column % 8 * padded_stride(width) if ENDS else column // VEC * VEC


@triton.jit
def _load_inputs(x_ptr, gate_ptr, x_at, gate_at, start, mask, VEC: tl.constexpr):
    """A block of `x`, SiLU of the gate there, and its derivative. No gate is a factor of 1."""
    x, silu, derivative = load_block(x_ptr, x_at, 1, start, mask, VEC), 1.0, 0.0
    if gate_ptr is not None:
        gate = load_block(gate_ptr, gate_at, 1, start, mask, VEC)
        opening, slope = gate_and_slope(gate, x_ptr, SILU)
        silu, derivative = gate * opening, opening + slope
    return x, silu, derivative


@triton.jit
def _load_gated(x_ptr, gate_ptr, x_at, gate_at, start, mask, NORM_FIRST: tl.constexpr, VEC: tl.constexpr):
    """A gated block, and the squares of what the norm takes."""
    x, silu, _ = _load_inputs(x_ptr, gate_ptr, x_at, gate_at, start, mask, VEC)
    gated = x * silu
    return gated, x * x if NORM_FIRST else gated * gated


@triton.jit
def _place(groups, size, ROWS: tl.constexpr):
    """The rows of a program that takes one tile, and the first column of its group."""
    program, groups = tl.program_id(0), groups.to(tl.int32)
    return row_numbers(program // groups, ROWS), program % groups * size


@kernel
def gated_norm_forward(
    x_ptr,
    gate_ptr,
    weight_ptr,
    y_ptr,
    height: tl.int64,
    groups: tl.int64,
    size: tl.int64,
    x_stride: tl.int64,
    gate_stride: tl.int64,
    eps,
    NORM_FIRST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WHOLE: tl.constexpr,
    VEC: tl.constexpr,
    ENDS: tl.constexpr,
):
    rows, column = _place(groups, size, ROWS)
    live, bulk = rows < height, bulk_width(size, ENDS)
    x_at, gate_at, y_at = rows * x_stride + column, rows * gate_stride + column, rows * groups * size + column
    weight_at = _weight_of_bulk(column, y_at, groups * size, VEC, ENDS)
    if ENDS:
        at_ends, in_ends = row_ends(y_at, live, size, 1)
        ends, end_squares = _load_gated(x_ptr, gate_ptr, x_at, gate_at, at_ends, in_ends, NORM_FIRST, 1)
    if WHOLE:
        mask = live & columns_inside(bulk, 0, COLUMNS, VEC)
        gated, squares = _load_gated(x_ptr, gate_ptr, x_at, gate_at, 0, mask, NORM_FIRST, VEC)
    else:
        squares = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, bulk, COLUMNS):
            mask = live & columns_inside(bulk, start, COLUMNS, VEC)
            squares += _load_gated(x_ptr, gate_ptr, x_at, gate_at, start, mask, NORM_FIRST, VEC)[1]
    total = row_sum(squares) + row_sum(end_squares) if ENDS else row_sum(squares)
    rstd = rsqrt(divide(total, size.to(tl.float32)) + eps)
    if WHOLE:
        store_block(y_ptr, y_at, 1, 0, mask, gated * rstd * _load_weight(weight_ptr, weight_at, mask), VEC)
    else:
        for done in range(0, bulk, COLUMNS):
            start = last_block(bulk, COLUMNS) - done
            mask = live & columns_inside(bulk, start, COLUMNS, VEC)
            y = _load_gated(x_ptr, gate_ptr, x_at, gate_at, start, mask, NORM_FIRST, VEC)[0] * rstd
            store_block(y_ptr, y_at, 1, start, mask, y * _load_weight(weight_ptr, weight_at + start, mask), VEC)
    if ENDS:
        ends = ends * rstd * _load_weight(weight_ptr, column + at_ends, in_ends)
        store_block(y_ptr, y_at, 1, at_ends, in_ends, ends, 1)


@triton.jit
def _around_the_norm(x, dy, silu, weight, NORM_FIRST: tl.constexpr):
    """What goes into the norm, the gradient of the weighted result, and that of the result before the weight."""
    if NORM_FIRST:
        dy *= silu
    else:
        x *= silu
    # The explicit fma rounds the product. Fused into a later subtraction, it would not cancel against its own mean.
    return x, dy, tl.fma(dy, weight, 0.0)


@triton.jit
def _terms(x, dy, silu, weight, NORM_FIRST: tl.constexpr):
    """The terms of the two sums over a group that its gradient needs."""
    inner, _, dnormed = _around_the_norm(x, dy, silu, weight, NORM_FIRST)
    return inner * inner, dnormed * inner


@triton.jit
def _add_sums(square, product, x, dy, silu, weight, NORM_FIRST: tl.constexpr):
    squares, products = _terms(x, dy, silu, weight, NORM_FIRST)
    more_square, more_product = row_sums(squares, products)
    return square + more_square, product + more_product


@kernel
def gated_norm_sums(
    dy_ptr,
    x_ptr,
    gate_ptr,
    weight_ptr,
    sums_ptr,
    height: tl.int64,
    groups: tl.int64,
    size: tl.int64,
    dy_stride: tl.int64,
    x_stride: tl.int64,
    gate_stride: tl.int64,
    NORM_FIRST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VEC: tl.constexpr,
    ENDS: tl.constexpr,
):
    """The two sums per group that `gated_norm_backward` takes itself when it can hold a whole group."""
    rows, column = _place(groups, size, ROWS)
    live, bulk = rows < height, bulk_width(size, ENDS)
    dy_at, x_at, gate_at = rows * dy_stride + column, rows * x_stride + column, rows * gate_stride + column
    weight_at = _weight_of_bulk(column, x_at, groups * size, VEC, ENDS)
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    products = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, bulk, COLUMNS):
        mask = live & columns_inside(bulk, start, COLUMNS, VEC)
        dy = load_block(dy_ptr, dy_at, 1, start, mask, VEC)
        x, silu, _ = _load_inputs(x_ptr, gate_ptr, x_at, gate_at, start, mask, VEC)
        more_squares, more_products = _terms(x, dy, silu, _load_weight(weight_ptr, weight_at + start, mask), NORM_FIRST)
        squares, products = squares + more_squares, products + more_products
    square, product = row_sums(squares, products)
    if ENDS:
        at_ends, in_ends = row_ends(x_at, live, size, 1)
        dy_ends = load_block(dy_ptr, dy_at, 1, at_ends, in_ends, 1)
        x_ends, silu_ends, _slope = _load_inputs(x_ptr, gate_ptr, x_at, gate_at, at_ends, in_ends, 1)
        weight_ends = _load_weight(weight_ptr, column + at_ends, in_ends)
        square, product = _add_sums(square, product, x_ends, dy_ends, silu_ends, weight_ends, NORM_FIRST)
    pairs = sums_ptr + (rows * groups + tl.program_id(0) % groups.to(tl.int32)) * 2
    tl.store(pairs, square, mask=live)
    tl.store(pairs + 1, product, mask=live)


@triton.jit
def _store_gradients(
    dx_ptr,
    dgate_ptr,
    at,
    start,
    mask,
    x,
    dy,
    silu,
    slope,
    weight,
    rstd,
    product,
    NORM_FIRST: tl.constexpr,
    VEC: tl.constexpr,
):
    """Returns the terms of the weight's gradient. `product` is the mean of the second of `_terms`."""
    inner, dweighted, dnormed = _around_the_norm(x, dy, silu, weight, NORM_FIRST)
    normed = inner * rstd
    dinner = (dnormed - normed * (product * rstd)) * rstd
    store_block(dx_ptr, at, 1, start, mask, dinner if NORM_FIRST else dinner * silu, VEC)
    if dgate_ptr is not None:
        store_block(dgate_ptr, at, 1, start, mask, (dy * weight * normed if NORM_FIRST else dinner * x) * slope, VEC)
    return dweighted * normed


@kernel
def gated_norm_backward(
    dy_ptr,
    x_ptr,
    gate_ptr,
    weight_ptr,
    sums_ptr,
    dx_ptr,
    dgate_ptr,
    dweight_ptr,
    height: tl.int64,
    groups: tl.int64,
    size: tl.int64,
    dy_stride: tl.int64,
    x_stride: tl.int64,
    gate_stride: tl.int64,
    shares: tl.int64,
    eps,
    NORM_FIRST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    VEC: tl.constexpr,
    ENDS: tl.constexpr,
):
    """Each program takes one block of columns of one group, in every `shares`-th tile of rows.

    It leaves its part of one row of partial weight gradients: atomics would not repeat from run to run. With ENDS,
    `shares` is a multiple of 8, so that all of a program's rows have their bulk in the same columns. The first block's
    programs take the ends.
    """
    bulk, width, count = bulk_width(size, ENDS), groups * size, size.to(tl.float32)
    program, blocks = tl.program_id(0), tl.cdiv(bulk, COLUMNS).to(tl.int32)
    start = (program % blocks).to(tl.int64) * COLUMNS
    group, share = program // blocks % groups.to(tl.int32), (program // blocks // groups.to(tl.int32)).to(tl.int64)
    column, inside = group * size, columns_inside(bulk, start, COLUMNS, VEC)
    share_at = share * width + column
    weight = _load_weight(weight_ptr, _weight_of_bulk(column, share_at, width, VEC, ENDS) + start, inside)
    dweight = tl.zeros((ROWS, COLUMNS), tl.float32)
    if ENDS:
        at_ends, in_ends = row_ends(share_at, start == 0, size, 1)
        weight_ends = _load_weight(weight_ptr, column + at_ends, in_ends)
        dweight_ends = tl.zeros((ROWS, 16), tl.float32)
    # fmt: off
    for first_row in tl.range(share * ROWS, height, shares * ROWS, num_stages=STAGES):
        rows = rows_from(first_row, ROWS)
        dy_at, x_at, gate_at = rows * dy_stride + column, rows * x_stride + column, rows * gate_stride + column
        live, at = rows < height, rows * width + column
        mask = inside if ROWS == 1 else live & inside
        dy = load_block(dy_ptr, dy_at, 1, start, mask, VEC)
        x, silu, slope = _load_inputs(x_ptr, gate_ptr, x_at, gate_at, start, mask, VEC)
        if ENDS:
            dy_ends = load_block(dy_ptr, dy_at, 1, at_ends, live & in_ends, 1)
            x_ends, silu_ends, slope_ends = _load_inputs(x_ptr, gate_ptr, x_at, gate_at, at_ends, live & in_ends, 1)
        if sums_ptr is None:
            squares, products = _terms(x, dy, silu, weight, NORM_FIRST)
            square, product = row_sums(squares, products)
            if ENDS:
                square, product = _add_sums(square, product, x_ends, dy_ends, silu_ends, weight_ends, NORM_FIRST)
        else:
            pairs = sums_ptr + (rows * groups + group) * 2
            square, product = tl.load(pairs, mask=live, other=0.0), tl.load(pairs + 1, mask=live, other=0.0)
        # With eps = 0, the rows past the end would get an infinite rstd.
        rstd, product = tl.where(live, rsqrt(divide(square, count) + eps), 0.0), divide(product, count)
        dweight += _store_gradients(
            dx_ptr, dgate_ptr, at, start, mask, x, dy, silu, slope, weight, rstd, product, NORM_FIRST, VEC
        )
        if ENDS:
            dweight_ends += _store_gradients(
                dx_ptr, dgate_ptr, at, at_ends, live & in_ends, x_ends, dy_ends, silu_ends, slope_ends, weight_ends,
                rstd, product, NORM_FIRST, 1,
            )
    # fmt: on
    if dweight_ptr is not None:
        store_block(dweight_ptr, share_at, 1, start, inside, tl.sum(dweight, axis=0)[None, :], VEC)
        if ENDS:
            store_block(dweight_ptr, share_at, 1, at_ends, in_ends, tl.sum(dweight_ends, axis=0)[None, :], 1)
