"""Several linear layers of one input in one launch, with the norm before them and the sums after them.

A `layer` is a `launch.Layer`, and `norm` a `FusedNorm` or None. `linears/kernels.py` explains the constants.
"""

import triton
import triton.language as tl

from xpu_core_kernels._lib.kernels import kernel
from xpu_core_kernels._ops.linears.kernels import gated, many_token_sums, one_token_sums, split_sums, weight_rows


@triton.jit
def _locate(rows, TOKENS: tl.constexpr):
    """This program's tile of the weights, its tokens as a row, and which of those exist.

    Programs that read the same weights are neighbours, so that all but one find them in the cache.
    """
    tiles = tl.cdiv(rows.to(tl.int32), TOKENS)
    first = (tl.program_id(0) % tiles).to(tl.int64) * TOKENS
    tokens = first if TOKENS == 1 else first + tl.arange(0, TOKENS)[None, :]
    return tl.program_id(0) // tiles, tl.minimum(tokens, rows - 1), tokens < rows


@triton.jit
def _sums(
    x_ptr,
    norm,
    matrices,
    COUNT: tl.constexpr,
    tile,
    outs,
    tokens,
    live,
    DEPTH: tl.constexpr,
    TOKENS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    ALIGNED: tl.constexpr,
    LANES: tl.constexpr,
    SPLITS: tl.constexpr,
):
    x_ptrs = x_ptr + tokens * DEPTH
    if TOKENS == 1:
        sums = one_token_sums(x_ptrs, norm, matrices, COUNT, outs, DEPTH, STEP, STAGES, ALIGNED, LANES)
    elif SPLITS > 1:
        sums = split_sums(x_ptrs, live, matrices, COUNT, tile, outs.shape[0], DEPTH, SPLITS, LANES)
    else:
        sums = many_token_sums(x_ptrs, live, matrices, COUNT, outs, DEPTH, STEP, STAGES, ALIGNED, LANES)
    return sums


@triton.jit
def _wide_dot(a, b, total):
    """`total + a @ b` for float32 factors, to 16 bits, on the matrix engine. A float32 `tl.dot` would spill."""
    a_high, b_high = a.to(tl.bfloat16), b.to(tl.bfloat16)
    a_low, b_low = (a - a_high.to(tl.float32)).to(tl.bfloat16), (b - b_high.to(tl.float32)).to(tl.bfloat16)
    return tl.dot(a_high, b_high, tl.dot(a_low, b_high, tl.dot(a_high, b_low, total)))


@triton.jit
def _add_bias_and_adapter(sums, layer, outs, tokens, TOKENS: tl.constexpr):
    if layer.bias_ptr is not None:
        sums += tl.load(layer.bias_ptr + outs).to(tl.float32)
    if layer.low_ptr is not None:
        terms = tl.zeros_like(sums)
        for first in tl.range(0, layer.rank, 16, num_stages=1):
            across, down = first + tl.arange(0, 16)[None, :], first + tl.arange(0, 16)[:, None]
            up = tl.load(layer.up_ptr + outs.to(tl.int64) * layer.rank + across, mask=across < layer.rank, other=0.0)
            if TOKENS == 1:
                low = tl.load(layer.low_ptr + tokens * layer.rank + across, mask=across < layer.rank, other=0.0)
                terms += tl.sum(up.to(tl.float32) * low, 1)[:, None]
            else:
                low = tl.load(layer.low_ptr + tokens * layer.rank + down, mask=down < layer.rank, other=0.0)
                terms = _wide_dot(up.to(tl.float32), low, terms)
        sums += layer.scale * terms
    return sums


@kernel
def few_rows_project(
    x_ptr,
    residual_ptr,
    norm,
    layers,
    y_ptrs,
    rows: tl.int64,
    DEPTH: tl.constexpr,
    TOKENS: tl.constexpr,
    ALIGNED: tl.constexpr,
    OUTS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    LANES: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """The tiles of the first layer come first, then those of the next."""
    tile, tokens, live = _locate(rows, TOKENS)
    for each in tl.static_range(len(y_ptrs)):
        height = layers[each].matrix.height
        if (tile >= 0) & (tile * OUTS < height):
            outs, inside = weight_rows(tile, height, OUTS)
            places = tokens * height + outs
            residual = 0.0 if residual_ptr is None else tl.load(residual_ptr + places)
            sums = _sums(
                x_ptr,
                norm,
                (layers[each].matrix,),
                1,
                tile,
                outs,
                tokens,
                live,
                DEPTH,
                TOKENS,
                STEP,
                STAGES,
                ALIGNED,
                LANES,
                SPLITS,
            )
            y = _add_bias_and_adapter(sums[0], layers[each], outs, tokens, TOKENS) + residual
            tl.store(y_ptrs[each] + places, y.to(y_ptrs[each].dtype.element_ty), mask=inside & live)
        tile -= (height + OUTS - 1) // OUTS


@kernel
def few_rows_gated(
    x_ptr,
    norm,
    gate,
    up,
    y_ptr,
    rows: tl.int64,
    ACTIVATION: tl.constexpr,
    DEPTH: tl.constexpr,
    TOKENS: tl.constexpr,
    ALIGNED: tl.constexpr,
    OUTS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    LANES: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """A program takes the same rows of both layers."""
    tile, tokens, live = _locate(rows, TOKENS)
    outs, inside = weight_rows(tile, gate.matrix.height, OUTS)
    sums = _sums(
        x_ptr,
        norm,
        (gate.matrix, up.matrix),
        2,
        tile,
        outs,
        tokens,
        live,
        DEPTH,
        TOKENS,
        STEP,
        STAGES,
        ALIGNED,
        LANES,
        SPLITS,
    )
    gates = _add_bias_and_adapter(sums[0], gate, outs, tokens, TOKENS)
    y = gated(gates, _add_bias_and_adapter(sums[1], up, outs, tokens, TOKENS), y_ptr, ACTIVATION)
    tl.store(y_ptr + tokens * gate.matrix.height + outs, y.to(y_ptr.dtype.element_ty), mask=inside & live)
