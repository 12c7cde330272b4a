"""Addressing and arithmetic that the kernels share.

Sizes and strides are 64-bit and unspecialised, so offsets never wrap and a new size never causes a new build. What the
compiler needs for wide accesses comes through the constant VEC, which divides every width and stride.

Parameters come in the order that `Device.launch` takes: tensors, scalars, constants.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

LOWEST = tl.constexpr(-3.4028234663852886e38)
"""Where a running maximum starts. It is finite so that a block of -inf gives zeros rather than NaN."""


def kernel(function):
    """`triton.jit`, without specialising on the values of `tl.int64` parameters."""
    sizes = [name for name, annotation in function.__annotations__.items() if annotation is tl.int64]
    return triton.jit(function, do_not_specialize=sizes)


@triton.jit
def row_numbers(tile, ROWS: tl.constexpr):
    """The rows of a tile, as a column."""
    return tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def rows_from(first, ROWS: tl.constexpr):
    """ROWS rows as a column, or one as a scalar, which loads a per-row value once instead of once per element."""
    return first if ROWS == 1 else first + tl.arange(0, ROWS)[:, None]


@triton.jit
def columns_inside(width, start, COLUMNS: tl.constexpr, VEC: tl.constexpr):
    """Which columns of the block at `start` exist."""
    return tl.arange(0, COLUMNS)[None, :] < tl.minimum(width - start, COLUMNS).to(tl.int32) // VEC * VEC


@triton.jit
def addresses(base, rows, stride, start, COLUMNS: tl.constexpr, VEC: tl.constexpr):
    """Pointers to the block at column `start` of `rows`."""
    return base + start + rows * (stride // VEC * VEC) + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def load_block(base, rows, stride, start, mask, VEC: tl.constexpr):
    """A block as float32, with zeros outside `mask`."""
    return tl.load(addresses(base, rows, stride, start, mask.shape[1], VEC), mask=mask, other=0.0).to(tl.float32)


@triton.jit
def load_vector(base, start, mask):
    """A stretch of a vector as float32, repeated for each row of `mask`."""
    pointers, mask = tl.broadcast(base + start + tl.arange(0, mask.shape[1])[None, :], mask)
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def store_block(base, rows, stride, start, mask, values, VEC: tl.constexpr):
    tl.store(addresses(base, rows, stride, start, mask.shape[1], VEC), values.to(base.dtype.element_ty), mask=mask)


@triton.jit
def row_sum(values):
    return tl.sum(values, axis=1)[:, None]


@triton.jit
def row_max(values):
    return tl.max(values, axis=1)[:, None]


@triton.jit
def _add_pairs(a, b, other_a, other_b):
    return a + other_a, b + other_b


@triton.jit
def row_sums(a, b):
    """Two row sums for the barriers of one."""
    sum_a, sum_b = tl.reduce((a, b), 1, _add_pairs)
    return sum_a[:, None], sum_b[:, None]


@triton.jit
def exp(x, like):
    """e**x, accurate enough for the dtype that `like` points to."""
    return libdevice.exp(x) if like.dtype.element_ty == tl.float32 else tl.exp2(x * 1.4426950408889634)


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
