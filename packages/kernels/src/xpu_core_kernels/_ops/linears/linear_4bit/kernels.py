"""Dequantizing a whole 4-bit matrix, for products with many rows."""

import triton
import triton.language as tl

from xpu_core_kernels._ops.linears.kernels import load_weights, weight_rows


@triton.jit
def dequantize_4bit(
    matrix,
    y_ptr,
    DEPTH: tl.constexpr,
    ALIGNED: tl.constexpr,
    OUTS: tl.constexpr,
    STEP: tl.constexpr,
    LANES: tl.constexpr,
):
    STEPS: tl.constexpr = (DEPTH + STEP - 1) // STEP
    outs, inside = weight_rows(tl.program_id(0) // STEPS, matrix.height, OUTS)
    start = tl.program_id(0) % STEPS * STEP
    weights, columns = (
        load_weights(matrix, outs, start, DEPTH, STEP, ALIGNED, LANES),
        start + tl.arange(0, STEP)[None, :],
    )
    tl.store(
        y_ptr + outs.to(tl.int64) * DEPTH + columns, weights.to(y_ptr.dtype.element_ty), mask=inside & (columns < DEPTH)
    )
