"""Kernels for the driver's tests and benchmark."""

import triton
import triton.language as tl


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


@triton.jit
def norm(x, weight, out, stride, n, eps, BLOCK: tl.constexpr):
    """Six run-time arguments and local memory. It spills with a BLOCK of 4096 and an odd `n`."""
    row, column = tl.program_id(0) * stride, tl.arange(0, BLOCK)
    values = tl.load(x + row + column, column < n, 0.0)
    scale = tl.rsqrt(tl.sum(values * values) / n + eps)
    tl.store(out + row + column, values * scale * tl.load(weight + column, column < n), column < n)


@triton.jit
def no_arguments():
    pass


@triton.jit
def nineteen(a, b, c, d, e, f, g, h, i, j, k, m, n, o, p, q, r, s, t):
    pass


@triton.jit
def _with_block_pointers(a, b, out):
    left = tl.make_block_ptr(a, (64, 64), (64, 1), (0, 0), (32, 32), (1, 0))
    right = tl.make_block_ptr(b, (64, 64), (64, 1), (0, 0), (32, 32), (1, 0))
    result = tl.make_block_ptr(out, (64, 64), (64, 1), (0, 0), (32, 32), (1, 0))
    tl.store(result, tl.dot(tl.load(left), tl.load(right)).to(out.dtype.element_ty))


@triton.jit
def _with_descriptors(a, b, out):
    left = tl.make_tensor_descriptor(a, (64, 64), (64, 1), (32, 32)).load((0, 0))
    right = tl.make_tensor_descriptor(b, (64, 64), (64, 1), (32, 32)).load((0, 0))
    result = tl.make_tensor_descriptor(out, (64, 64), (64, 1), (32, 32))
    result.store((0, 0), tl.dot(left, right).to(out.dtype.element_ty))


#: The newest Tritons have no block pointers.
tile_product = _with_descriptors if hasattr(tl, "make_tensor_descriptor") else _with_block_pointers
