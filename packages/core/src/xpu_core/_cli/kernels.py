"""The kernels of `demo` and `doctor`."""

import triton
import triton.language as tl


@triton.jit
def double(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, 2 * tl.load(x + at, at < n), at < n)


@triton.jit
def whole_row_norm(x, weight, out, eps, WIDTH: tl.constexpr):
    """RMSNorm as it is often written: a program holds a whole row in its registers."""
    columns = tl.arange(0, WIDTH)
    at = tl.program_id(0) * WIDTH + columns
    values, scale = tl.load(x + at), tl.load(weight + columns)
    tl.store(out + at, values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * scale)
