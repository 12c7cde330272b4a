"""Dequantizing a whole 4-bit matrix, with an adapter added to it on the way."""

import triton
import triton.language as tl

from xpu_core_kernels._ops.linears.kernels import load_weights, weight_rows
from xpu_core_kernels._ops.linears.weights import Matrix


@triton.jit
def _dithered_sum(weights, term, outs, columns, DROPPED: tl.constexpr):
    """`weights + term`, such that dropping its DROPPED low bits gives a term below one unit of rounding no bias.

    Early in training most terms are that small, and rounding to the nearest would drop them all. So noise is added
    before the low bits are cut. It depends only on the position, so results repeat. Its two factors are the 32-bit
    steps of the R2 sequence, which covers a plane evenly.
    """
    noise = ((outs * -1052792407 + columns * -1847521883) >> (32 - DROPPED)) & ((1 << DROPPED) - 1)
    total = weights + term
    dithered = ((total.to(tl.int32, bitcast=True) + noise) & -(1 << DROPPED)).to(tl.float32, bitcast=True)
    return tl.where(tl.abs(term) * (1 << (23 - DROPPED)) < tl.abs(weights), dithered, total)


@triton.jit
def merge_4bit(
    y_ptr,
    factors_ptr,
    ptr,
    height,
    stride,
    table_ptr,
    scales_ptr,
    block_bits,
    inner_ptr,
    outer_ptr,
    offset_ptr,
    outer_bits,
    down_start,
    up_start,
    scale,
    DEPTH: tl.constexpr,
    RANK: tl.constexpr,
    DROPPED: tl.constexpr,
    OUTS: tl.constexpr,
    STEP: tl.constexpr,
    LANES: tl.constexpr,
):
    """`matrix + scale * up @ down`, for an aligned matrix. Both factors lie in one vector of the dtype of y.

    The members of the `Matrix` come one by one, as a launch with a tuple takes the host twice as long on CUDA.
    """
    down_ptr, up_ptr = factors_ptr + down_start, factors_ptr + up_start
    STEPS: tl.constexpr = (DEPTH + STEP - 1) // STEP
    dtype: tl.constexpr = y_ptr.dtype.element_ty
    tile, start = tl.program_id(0) // STEPS, tl.program_id(0) % STEPS * STEP
    outs, inside = weight_rows(tile, height, OUTS)
    columns = start + tl.arange(0, STEP)[None, :]
    term = tl.zeros((OUTS, STEP), tl.float32)
    for first in tl.range(0, RANK, 16, num_stages=1):
        ranks = first + tl.arange(0, 16)
        in_up, has_up = outs * RANK + ranks[None, :], inside & (ranks[None, :] < RANK)
        in_down, has_down = ranks[:, None] * DEPTH + columns, (ranks[:, None] < RANK) & (columns < DEPTH)
        up = tl.load(up_ptr + in_up, mask=has_up, other=0.0)
        down = tl.load(down_ptr + in_down, mask=has_down, other=0.0)
        term = tl.dot(up, down, term)
    # Rounded first, so that an adapter of zeros gives exactly the layer without it.
    weights = (
        load_weights(
            Matrix(
                ptr, height, stride, table_ptr, scales_ptr, block_bits, inner_ptr, outer_ptr, offset_ptr, outer_bits
            ),
            outs,
            start,
            DEPTH,
            STEP,
            True,
            LANES,
        )
        .to(dtype)
        .to(tl.float32)
    )
    merged = _dithered_sum(weights, term * scale, outs, columns, DROPPED).to(dtype)
    tl.store(y_ptr + outs.to(tl.int64) * DEPTH + columns, merged, mask=inside & (columns < DEPTH))
