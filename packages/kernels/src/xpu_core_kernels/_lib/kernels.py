"""Addressing and arithmetic that the kernels share.

Sizes and strides are 64-bit and unspecialised, so offsets never wrap and a new size never causes a new build. What the
compiler needs for wide accesses comes through the constant VEC: a block starts at a multiple of it, and is masked in
whole multiples of it.

Where rows do not start or end at such multiples, a kernel has ENDS. Each row is then cut into a bulk, which starts at
the row's first aligned element, and the 7 to 14 elements before and after it. Those are one more small block, which is
moved element by element. No access leaves its row.

A row that fits a tile is held as a tuple of BLOCKS blocks. Their number need not be a power of two, so little is
padding, and a narrow row is spread over few lanes, which have little to exchange. BLOCKS is 0 for a wider row.

A parameter called `dtype_ptr` is never read. Its element type tells a function how accurate its result must be.

Parameters come in the order that `Device.launch` takes: tensors, scalars, constants.
"""

# Triton 3.3 goes on compiling what follows a `return` inside an `if`, so the `else` is needed.
# ruff: noqa: RET505
# A tuple of blocks grows from an empty one, which Triton lets nothing annotate.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl
from triton.language.extra import libdevice

NEGATIVE_INFINITY = tl.constexpr(float("-inf"))
LOWEST = tl.constexpr(-3.4028234663852886e38)
"""Where a running maximum starts. It is finite so that a block of -inf gives zeros rather than NaN."""


def kernel(function):
    """`triton.jit`, without specialising on the values of `tl.int64` parameters."""
    sizes = [name for name, annotation in function.__annotations__.items() if annotation is tl.int64]
    return triton.jit(function, do_not_specialize=sizes)


@triton.jit
def rows_from(first, ROWS: tl.constexpr, STEP: tl.constexpr = 1):
    """The numbers of ROWS rows, as a (ROWS, 1) column, or as a scalar if ROWS is 1.

    Every per-row value has that shape. A scalar is loaded once instead of once per element, and does not force
    the small block of ends into the register layout of the bulk.
    """
    return first if ROWS == 1 else first + tl.arange(0, ROWS)[:, None] * STEP


@triton.jit
def row_numbers(tile, ROWS: tl.constexpr):
    return rows_from(tile.to(tl.int64) * ROWS, ROWS)


@triton.jit
def per_row(value, ROWS: tl.constexpr):
    return tl.full((), value, tl.float32) if ROWS == 1 else tl.full((ROWS, 1), value, tl.float32)


@triton.jit
def bulk_width(width, ENDS: tl.constexpr):
    """The columns that blocks cover. It is the same for every row, wherever the row starts."""
    return (width - 7) // 8 * 8 if ENDS else width


@triton.jit
def bulk_start(rows, stride, ENDS: tl.constexpr):
    """The column at which the bulk of each row starts."""
    return (-rows * stride & 7).to(tl.int32) if ENDS else 0


@triton.jit
def row_ends(rows, live, width, stride):
    """The `start` and the mask to pass to `load_block` or `store_block`, with VEC = 1, to move the ends of `rows`."""
    index, bulk = tl.arange(0, 16)[None, :], bulk_width(width, True)
    return tl.where(index < bulk_start(rows, stride, True), 0, bulk), live & (index < width - bulk)


@triton.jit
def columns_inside(width, start, COLUMNS: tl.constexpr, VEC: tl.constexpr):
    """Which columns of the block at `start` exist."""
    return tl.arange(0, COLUMNS)[None, :] < tl.minimum(width - start, COLUMNS).to(tl.int32) // VEC * VEC


@triton.jit
def block_inside(width, INDEX: tl.constexpr, BLOCKS: tl.constexpr, COLUMNS: tl.constexpr, VEC: tl.constexpr):
    """Which columns of one of a row's blocks exist. All do, except in the last."""
    if INDEX == BLOCKS - 1:
        return columns_inside(width, INDEX * COLUMNS, COLUMNS, VEC)
    else:
        return tl.full((1, COLUMNS), True, tl.int1)


@triton.jit
def last_block(width, COLUMNS: tl.constexpr):
    """Where a second pass over a row starts. It runs backwards, since what was read last may still be in the cache."""
    return (width - 1) // COLUMNS * COLUMNS


@triton.jit
def addresses(base, rows, stride, start, COLUMNS: tl.constexpr, VEC: tl.constexpr):
    """Pointers to the block that lies `start` columns after the first aligned element of `rows`."""
    return base + start + (rows * stride + (VEC - 1)) // VEC * VEC + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def load_raw(base, rows, stride, start, mask, VEC: tl.constexpr, OTHER: tl.constexpr = 0.0):
    """A block in its own dtype, with OTHER outside `mask`."""
    return tl.load(addresses(base, rows, stride, start, mask.shape[1], VEC), mask=mask, other=OTHER)


@triton.jit
def load_block(base, rows, stride, start, mask, VEC: tl.constexpr, OTHER: tl.constexpr = 0.0):
    """A block as float32, with OTHER outside `mask`."""
    return load_raw(base, rows, stride, start, mask, VEC, OTHER).to(tl.float32)


@triton.jit
def load_row(
    base,
    rows,
    stride,
    start,
    live,
    width,
    BLOCKS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VEC: tl.constexpr,
    OTHER: tl.constexpr = 0.0,
):
    """The blocks of `width` columns from `start` on, in their own dtype."""
    pointers, blocks = addresses(base, rows, stride, start, COLUMNS, VEC), ()
    for index in tl.static_range(BLOCKS):
        mask = block_inside(width, index, BLOCKS, COLUMNS, VEC) & live
        blocks += (tl.load(pointers + index * COLUMNS, mask=mask, other=OTHER),)
    return blocks


@triton.jit
def widen_again(raw):
    """`raw` as float32, written so that the compiler does not reuse an earlier conversion of the same values.

    NVIDIA's compiler would otherwise keep the float32 row in registers across a reduction, beside the 16-bit one.
    """
    if raw.dtype == tl.bfloat16:
        return (raw.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif raw.dtype == tl.float16:
        return (raw + 0.0).to(tl.float32)
    else:
        return raw


@triton.jit
def load_vector(base, start, mask):
    """A stretch of a vector as float32, repeated for each row of `mask`."""
    pointers, mask = tl.broadcast(base + start + tl.arange(0, mask.shape[1])[None, :], mask)
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def store_block(base, rows, stride, start, mask, values, VEC: tl.constexpr):
    tl.store(addresses(base, rows, stride, start, mask.shape[1], VEC), values.to(base.dtype.element_ty), mask=mask)


@triton.jit
def _flat(row):
    return tl.reshape(row, (row.shape[1],))


@triton.jit
def row_sum(values):
    return tl.sum(_flat(values), 0) if values.shape[0] == 1 else tl.sum(values, 1)[:, None]


@triton.jit
def row_max(values):
    return tl.max(_flat(values), 0) if values.shape[0] == 1 else tl.max(values, 1)[:, None]


@triton.jit
def blocks_max(blocks, BLOCKS: tl.constexpr):
    peaks = blocks[0].to(tl.float32)
    for index in tl.static_range(1, BLOCKS):
        peaks = tl.maximum(peaks, blocks[index].to(tl.float32))
    return row_max(peaks)


@triton.jit
def blocks_sum(blocks, BLOCKS: tl.constexpr):
    totals = blocks[0].to(tl.float32)
    for index in tl.static_range(1, BLOCKS):
        totals += blocks[index].to(tl.float32)
    return row_sum(totals)


@triton.jit
def _add_pairs(a, b, other_a, other_b):
    return a + other_a, b + other_b


@triton.jit
def row_sums(a, b):
    """The row sums of `a` and of `b`. They are reduced together, so that the warps synchronise once."""
    if a.shape[0] == 1:
        sum_a, sum_b = tl.reduce((_flat(a), _flat(b)), 0, _add_pairs)
    else:
        sums_a, sums_b = tl.reduce((a, b), 1, _add_pairs)
        sum_a, sum_b = sums_a[:, None], sums_b[:, None]
    return sum_a, sum_b


@triton.jit
def exp(x, dtype_ptr):
    """e**x, accurate enough for the dtype that `dtype_ptr` points to."""
    return libdevice.exp(x) if dtype_ptr.dtype.element_ty == tl.float32 else tl.exp2(x * 1.4426950408889634)


@triton.jit
def divide(a, b):
    """a / b, nearly correctly rounded. The hardware's division may be two units off."""
    quotient = a / b
    refined = quotient + tl.fma(-quotient, b, a) / b
    return tl.where(refined == refined, refined, quotient)


@triton.jit
def rsqrt(x):
    """x**-0.5, with one Newton step on top of the hardware's estimate."""
    estimate = tl.rsqrt(x)
    refined = tl.fma(0.5 * estimate, tl.fma(-x * estimate, estimate, 1.0), estimate)
    return tl.where(refined == refined, refined, estimate)


@triton.jit
def sigmoid(u, dtype_ptr):
    """sigmoid(u) and its derivative, computed so that neither overflows or loses digits to cancellation."""
    small = exp(-tl.abs(u), dtype_ptr)
    upper = divide(1.0, 1.0 + small) if dtype_ptr.dtype.element_ty == tl.float32 else 1.0 / (1.0 + small)
    lower = small * upper
    return tl.where(u < 0.0, lower, upper), lower * upper


@triton.jit
def _tanh(x, dtype_ptr):
    """tanh(x). For a 16-bit result, one exponential is accurate enough."""
    if dtype_ptr.dtype.element_ty == tl.float32:
        return libdevice.tanh(x)
    else:
        series = x * (1.0 + x * x * (-1.0 / 3.0 + x * x * (2.0 / 15.0)))
        return tl.where(tl.abs(x) < 0.125, series, 1.0 - 2.0 / (1.0 + exp(2.0 * x, dtype_ptr)))


@triton.jit
def cap_ratio(x, softcap, dtype_ptr):
    """tanh(x / softcap), accurate for the dtype that `dtype_ptr` points to. Times `softcap`, it is the capped `x`."""
    return _tanh(divide(x, softcap) if dtype_ptr.dtype.element_ty == tl.float32 else x * (1.0 / softcap), dtype_ptr)
