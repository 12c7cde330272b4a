"""Rotary position embedding of queries and keys, in one launch."""

import triton
import triton.language as tl

from xpu_core_kernels._lib.kernels import columns_inside, kernel, load_block, load_vector, store_block


@triton.jit
def _rotate(
    x_ptr,
    y_ptr,
    cos_ptr,
    sin_ptr,
    first_head,
    heads,
    x_stride,
    y_stride,
    size,
    start,
    INVERSE: tl.constexpr,
    ODD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VEC: tl.constexpr,
):
    """One block of columns in each half of ROWS heads of one token."""
    rows = first_head + tl.arange(0, ROWS)[:, None]
    short = size // 2 // VEC * VEC
    long = short + 1 if ODD else short
    # The output's first part has `front` columns and takes the input's last ones. Only ODD needs loads of its own.
    front = short if INVERSE else long
    back = long if INVERSE else short
    front_mask = (rows < heads) & columns_inside(front, start, COLUMNS, VEC)
    back_mask = (rows < heads) & columns_inside(back, start, COLUMNS, VEC)

    own_front = load_block(x_ptr, rows, x_stride, start, front_mask, VEC)
    own_back = load_block(x_ptr, rows, x_stride, start + front, back_mask, VEC)
    into_front = load_block(x_ptr, rows, x_stride, start + back, front_mask, VEC) if ODD else own_back
    into_back = load_block(x_ptr, rows, x_stride, start, back_mask, VEC) if ODD else own_front
    if INVERSE:
        into_front *= load_vector(sin_ptr, start + back, front_mask)
        into_back *= -load_vector(sin_ptr, start, back_mask)
    else:
        into_front *= -load_vector(sin_ptr, start, front_mask)
        into_back *= load_vector(sin_ptr, start + front, back_mask)
    y_front = own_front * load_vector(cos_ptr, start, front_mask) + into_front
    y_back = own_back * load_vector(cos_ptr, start + front, back_mask) + into_back
    store_block(y_ptr, rows, y_stride, start, front_mask, y_front, VEC)
    store_block(y_ptr, rows, y_stride, start + front, back_mask, y_back, VEC)


@triton.jit
def _token(base, batch, position, batch_stride, position_stride, VEC: tl.constexpr):
    return base + (batch * batch_stride + position * position_stride) // VEC * VEC


@kernel
def rope_rotate(
    q_ptr,
    k_ptr,
    cos_ptr,
    sin_ptr,
    q_out_ptr,
    k_out_ptr,
    length: tl.int64,
    size: tl.int64,
    q_heads: tl.int64,
    k_heads: tl.int64,
    q_batch_stride: tl.int64,
    q_head_stride: tl.int64,
    q_position_stride: tl.int64,
    k_batch_stride: tl.int64,
    k_head_stride: tl.int64,
    k_position_stride: tl.int64,
    q_out_batch_stride: tl.int64,
    q_out_head_stride: tl.int64,
    q_out_position_stride: tl.int64,
    k_out_batch_stride: tl.int64,
    k_out_head_stride: tl.int64,
    k_out_position_stride: tl.int64,
    table_batch_stride: tl.int64,
    table_position_stride: tl.int64,
    INVERSE: tl.constexpr,
    ODD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VEC: tl.constexpr,
):
    """Programs are ordered by token, then tile of heads (queries first), then block of columns.

    INVERSE applies the transpose of the rotation, which is its gradient. ODD says that `size` is odd.
    """
    blocks = tl.cdiv((size + 1) // 2, COLUMNS).to(tl.int32)
    q_tiles = tl.cdiv(q_heads, ROWS).to(tl.int32)
    tiles = q_tiles + tl.cdiv(k_heads, ROWS).to(tl.int32)
    program = tl.program_id(0)
    start = (program % blocks).to(tl.int64) * COLUMNS
    tile = program // blocks % tiles
    token = program // blocks // tiles
    batch = (token // length.to(tl.int32)).to(tl.int64)
    position = (token % length.to(tl.int32)).to(tl.int64)

    cos_ptr = _token(cos_ptr, batch, position, table_batch_stride, table_position_stride, VEC)
    sin_ptr = _token(sin_ptr, batch, position, table_batch_stride, table_position_stride, VEC)
    # fmt: off
    if tile < q_tiles:
        _rotate(
            _token(q_ptr, batch, position, q_batch_stride, q_position_stride, VEC),
            _token(q_out_ptr, batch, position, q_out_batch_stride, q_out_position_stride, VEC),
            cos_ptr, sin_ptr, tile.to(tl.int64) * ROWS, q_heads, q_head_stride, q_out_head_stride, size, start,
            INVERSE, ODD, ROWS, COLUMNS, VEC,
        )
    else:
        _rotate(
            _token(k_ptr, batch, position, k_batch_stride, k_position_stride, VEC),
            _token(k_out_ptr, batch, position, k_out_batch_stride, k_out_position_stride, VEC),
            cos_ptr, sin_ptr, (tile - q_tiles).to(tl.int64) * ROWS, k_heads, k_head_stride, k_out_head_stride, size,
            start, INVERSE, ODD, ROWS, COLUMNS, VEC,
        )
    # fmt: on
