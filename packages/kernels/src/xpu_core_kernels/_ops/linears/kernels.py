"""Products of a weight with a few rows of activations ("tokens"), which are bound by reading the weight once.

A program takes OUTS rows of the weight, and goes through their DEPTH columns STEP at a time. With TOKENS = 1 it
multiplies element by element and reduces once at the end. With more, it uses `tl.dot`, with the weight as the first
factor. Either way the sums have the shape (OUTS, TOKENS).

A `matrix` is a `weights.Matrix`. ALIGNED says that all rows can be read 16 bytes at a time. A lane then takes a chunk
of 32 4-bit weights, which is held as a tuple of 32 tensors with one element for each chunk.

Functions are told the COUNT of their matrices, because `len` of a tuple that contains None fails in Triton 3.6.
"""

# Triton 3.3 goes on compiling what follows a `return` inside an `if`, so the `else` is needed.
# ruff: noqa: RET505
# A tuple of blocks grows from an empty one, which Triton lets nothing annotate.
# mypy: disable-error-code="assignment, misc, var-annotated"

import triton
import triton.language as tl

from xpu_core_kernels._lib.activations import gate_and_slope
from xpu_core_kernels._ops.norms.kernels import fused_norm_factor, load_for_fused_norm


@triton.jit
def _inside(columns, LIMIT: tl.constexpr, STEP: tl.constexpr):
    """`columns < LIMIT`. If the steps end at LIMIT it is a constant, so that loads have no mask."""
    return tl.full(columns.shape, True, tl.int1) if LIMIT % STEP == 0 else columns < LIMIT


@triton.jit
def _load(pointers, columns, LIMIT: tl.constexpr, STEP: tl.constexpr):
    return tl.load(pointers, mask=_inside(columns, LIMIT, STEP), other=0)


@triton.jit
def _lookup(table_ptr, index):
    """`table[index]`. The load is flat, since Triton 3.3 would lay a gather in two dimensions out by columns."""
    return tl.reshape(tl.load(table_ptr + tl.reshape(index, (index.numel,))), index.shape)


@triton.jit
def _deinterleave(block, BITS: tl.constexpr):
    """2**BITS tensors, of which the i-th has the columns whose remainder is i."""
    parts = (block,)
    for _ in tl.static_range(BITS):
        evens, odds = (), ()
        for index in tl.static_range(len(parts)):
            even, odd = tl.split(tl.reshape(parts[index], (block.shape[0], parts[index].shape[1] // 2, 2)))
            evens, odds = evens + (even,), odds + (odd,)  # noqa: RUF005
        parts = evens + odds
    return parts


@triton.jit
def _interleave(parts, BITS: tl.constexpr):
    """The inverse of `_deinterleave`."""
    for _ in tl.static_range(BITS):
        joined = ()
        for index in tl.static_range(len(parts) // 2):
            joined += (tl.interleave(parts[index], parts[index + len(parts) // 2]),)
        parts = joined
    return parts[0]


@triton.jit
def _scales(matrix, blocks):
    scales = _lookup(matrix.scales_ptr, blocks)
    if matrix.nested_table_ptr is not None:
        outer = _lookup(matrix.nested_scales_ptr, blocks >> matrix.nested_block_bits)
        scales = _lookup(matrix.nested_table_ptr, scales.to(tl.int32)) * outer + tl.load(matrix.offset_ptr)
    return scales


@triton.jit
def _load_chunks(matrix, outs, first, DEPTH: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr):
    """Each chunk's four 32-bit words and its scale, in WIDTH columns of a 4-bit matrix from the chunk `first` on."""
    columns = first * 4 + tl.arange(0, WIDTH // 8)[None, :]
    pointers = matrix.ptr.to(tl.pointer_type(tl.int32)) + outs * (DEPTH // 8) + columns
    words = _deinterleave(_load(pointers, columns, DEPTH // 8, STEP // 8), 2)
    chunks = outs * (DEPTH // 32) + tl.minimum(first + tl.arange(0, WIDTH // 32)[None, :], DEPTH // 32 - 1)
    return words, _scales(matrix, chunks >> (matrix.block_bits - 5))


@triton.jit
def _unscaled(matrix, word, INDEX: tl.constexpr, LANES: tl.constexpr):
    """The table's value for one of the eight weights in a word.

    The LANES lanes of a warp hold the table between them, so this is one shuffle. A load needs a 64-bit address.
    """
    indices = tl.reshape((word >> (4 * (INDEX ^ 1))) & 15, (word.numel // LANES, LANES))
    table = tl.broadcast_to(tl.load(matrix.table_ptr + tl.arange(0, LANES) % 16)[None, :], indices.shape)
    return tl.reshape(tl.gather(table, indices, 1), word.shape)


@triton.jit
def _dequantized(
    matrix, outs, first, DEPTH: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr, LANES: tl.constexpr
):
    words, scales = _load_chunks(matrix, outs, first, DEPTH, WIDTH, STEP)
    values = ()
    for index in tl.static_range(32):
        values += (_unscaled(matrix, words[index // 8], index % 8, LANES) * scales,)
    return _interleave(values, 5)


@triton.jit
def load_weights(
    matrix, outs, start, DEPTH: tl.constexpr, STEP: tl.constexpr, ALIGNED: tl.constexpr, LANES: tl.constexpr
):
    """STEP columns of the rows `outs`, in a dense matrix's own dtype or else in float32. Past DEPTH they are finite."""
    columns = start + tl.arange(0, STEP)[None, :]
    if matrix.table_ptr is None:
        stride = matrix.stride // 8 * 8 if ALIGNED else matrix.stride
        return _load(matrix.ptr + outs.to(tl.int64) * stride + columns, columns, DEPTH, STEP)
    elif ALIGNED:
        return _dequantized(matrix, outs, start // 32, DEPTH, STEP, STEP, LANES)
    else:
        flat = outs.to(tl.int64) * DEPTH + tl.minimum(columns, DEPTH - 1)
        pairs = _lookup(matrix.ptr, flat >> 1).to(tl.int32)
        indices = tl.where(flat % 2 == 0, pairs >> 4, pairs & 15)
        return _lookup(matrix.table_ptr, indices) * _scales(matrix, flat >> matrix.block_bits)


@triton.jit
def _fold(block, WIDTH: tl.constexpr):
    """Add up neighbouring columns, which one lane holds, until WIDTH are left."""
    return tl.sum(tl.reshape(block, (block.shape[0], WIDTH, block.shape[1] // WIDTH)), 2)


@triton.jit
def _add_chunks(
    totals, squares, x_ptr, norm, matrices, outs, start, DEPTH: tl.constexpr, STEP: tl.constexpr, LANES: tl.constexpr
):
    """One step of one token with aligned 4-bit matrices. Each chunk's sum is scaled once."""
    loaded, sums = (), ()
    for each in tl.static_range(len(totals)):
        loaded += (_load_chunks(matrices[each], outs, start // 32, DEPTH, STEP, STEP),)
        sums += (tl.zeros_like(totals[each]),)
    for word in tl.static_range(4):
        index = tl.arange(0, STEP // 4)[None, :]
        columns = tl.max_contiguous(tl.multiple_of(start + index // 8 * 32 + word * 8 + index % 8, (1, 8)), (1, 8))
        x, more_squares = load_for_fused_norm(x_ptr, norm, columns, _inside(columns, DEPTH, STEP))
        xs, new_sums = _deinterleave(x, 3), ()
        squares += _fold(more_squares, STEP // 32)
        for each in tl.static_range(len(totals)):
            total = sums[each]
            for place in tl.static_range(8):
                total += _unscaled(matrices[each], loaded[each][0][word], place, LANES) * xs[place]
            new_sums += (total,)
        sums = new_sums
    new_totals = ()
    for each in tl.static_range(len(totals)):
        new_totals += (totals[each] + sums[each] * loaded[each][1],)
    return new_totals, squares


@triton.jit
def one_token_sums(
    x_ptr,
    norm,
    matrices,
    COUNT: tl.constexpr,
    outs,
    DEPTH: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    ALIGNED: tl.constexpr,
    LANES: tl.constexpr,
):
    """For each of COUNT `matrices`, the products of its rows `outs` with the token at `x_ptr`, after `norm`.

    The norm's factor is the same for all columns, so it is applied to the finished sums. STAGES steps are unrolled.
    """
    CHUNKS: tl.constexpr = ALIGNED and (matrices[0].table_ptr is not None and matrices[COUNT - 1].table_ptr is not None)
    WIDTH: tl.constexpr = STEP // (32 if CHUNKS else 8 if ALIGNED else 1)
    totals, squares = (), tl.zeros((1, WIDTH), tl.float32)
    for _ in tl.static_range(COUNT):
        totals += (tl.zeros((outs.shape[0], WIDTH), tl.float32),)
    for step in tl.range(0, (DEPTH + STEP - 1) // STEP, num_stages=1, loop_unroll_factor=STAGES):
        start = step * STEP
        if CHUNKS:
            totals, squares = _add_chunks(totals, squares, x_ptr, norm, matrices, outs, start, DEPTH, STEP, LANES)
        else:
            columns = start + tl.arange(0, STEP)[None, :]
            x, more_squares = load_for_fused_norm(x_ptr, norm, columns, _inside(columns, DEPTH, STEP))
            squares += _fold(more_squares, WIDTH)
            new_totals = ()
            for each in tl.static_range(COUNT):
                weights = load_weights(matrices[each], outs, start, DEPTH, STEP, ALIGNED, LANES)
                new_totals += (totals[each] + _fold(weights.to(tl.float32) * x, WIDTH),)
            totals = new_totals
    factor, sums = fused_norm_factor(norm, squares, DEPTH), ()
    for each in tl.static_range(COUNT):
        sums += (tl.sum(totals[each], 1)[:, None] * factor,)
    return sums


@triton.jit
def many_token_sums(
    x_ptrs,
    live,
    matrices,
    COUNT: tl.constexpr,
    outs,
    DEPTH: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    ALIGNED: tl.constexpr,
    LANES: tl.constexpr,
):
    """The same for the `live` tokens among those that start at `x_ptrs`. STAGES steps are loaded ahead."""
    totals = ()
    for _ in tl.static_range(COUNT):
        totals += (tl.zeros((outs.shape[0], x_ptrs.shape[1]), tl.float32),)
    for step in tl.range(0, (DEPTH + STEP - 1) // STEP, num_stages=STAGES):
        columns = step * STEP + tl.arange(0, STEP)[:, None]
        x, new_totals = tl.load(x_ptrs + columns, mask=live & _inside(columns, DEPTH, STEP), other=0.0), ()
        for each in tl.static_range(COUNT):
            weights = load_weights(matrices[each], outs, step * STEP, DEPTH, STEP, ALIGNED, LANES)
            new_totals += (tl.dot(weights.to(x.dtype), x, totals[each]),)
        totals = new_totals
    return totals


@triton.jit
def split_sums(
    x_ptrs,
    live,
    matrices,
    COUNT: tl.constexpr,
    tile,
    OUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLITS: tl.constexpr,
    LANES: tl.constexpr,
):
    """`many_token_sums` for aligned 4-bit matrices, where each of SPLITS warps multiplies 128 columns of its own.

    A sum does not depend on the order of the columns. They are put in the order in which each lane has already
    dequantized the weights that NVIDIA's matrix instruction wants from it, so none passes through shared memory.
    Nothing is loaded ahead: those copies bypass the L1 cache, where the programs of a core share the tokens.
    """
    STEP: tl.constexpr = SPLITS * 128
    lines = tl.arange(0, OUTS * SPLITS)[:, None]
    outs = tl.minimum(tile * OUTS + lines // (8 * SPLITS) * 8 + lines % 8, matrices[0].height - 1)
    index = tl.arange(0, 128)[None, :, None]
    places = tl.arange(0, SPLITS)[:, None, None] * 128 + index // 8 % 4 * 32 + index // 32 * 8 + index % 8
    totals = ()
    for _ in tl.static_range(COUNT):
        totals += (tl.zeros((SPLITS, OUTS, x_ptrs.shape[1]), tl.float32),)
    for step in tl.range(0, (DEPTH + STEP - 1) // STEP, num_stages=1):
        columns = tl.max_contiguous(tl.multiple_of(step * STEP + places, (1, 8, 1)), (1, 8, 1))
        x, new_totals = tl.load(x_ptrs + columns, mask=live & _inside(columns, DEPTH, STEP), other=0.0), ()
        for each in tl.static_range(COUNT):
            starts = step * SPLITS + lines // 8 % SPLITS
            weights = _dequantized(matrices[each], outs, starts * 4, DEPTH, 128, STEP, LANES).to(x.dtype)
            weights = tl.permute(tl.reshape(weights, (OUTS // 8, SPLITS, 8, 4, 4, 8)), (1, 0, 2, 4, 3, 5))
            new_totals += (tl.dot(tl.reshape(weights, (SPLITS, OUTS, 128)), x, totals[each]),)
        totals = new_totals
    sums = ()
    for each in tl.static_range(COUNT):
        sums += (tl.sum(totals[each], 0),)
    return sums


@triton.jit
def gated(gate, up, dtype_ptr, ACTIVATION: tl.constexpr):
    return gate * gate_and_slope(gate, dtype_ptr, ACTIVATION)[0] * up


@triton.jit
def weight_rows(tile, height, OUTS: tl.constexpr):
    """A tile's rows of the weight as a column, and which of them exist. The others repeat the last, to need no mask."""
    outs = tile * OUTS + tl.arange(0, OUTS)[:, None]
    return tl.minimum(outs, height - 1), outs < height
