"""Rotary position embedding of queries and keys, in one launch.

Each element becomes itself times a cosine, plus its partner times a signed sine. A program reads its block twice, the
second time from the cache and in the order of the partners. So it reads and writes whole stretches of memory, however
a head divides. Heads that are not aligned are taken several to a row, which makes the row aligned.
"""

import triton
import triton.language as tl

from xpu_core_kernels._lib.kernels import kernel


@triton.jit
def _whole(value, VEC: tl.constexpr):
    """`value`, which is a multiple of VEC, written so that the compiler can prove it."""
    return value // VEC * VEC


@triton.jit
def _swap_neighbours(x):
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    return tl.reshape(tl.join(odd, even), x.shape)


@triton.jit
def _in_planes(columns, half, second, third, plane_stride, PART: tl.constexpr):
    """Where `columns` are in a table of three planes, through which each half of a head goes in turn."""
    half, second = _whole(half, PART), _whole(second.to(tl.int32), PART)
    place, stride = columns - tl.where(columns < half, 0, half), _whole(plane_stride, PART)
    return columns + tl.where(place < second, 0, tl.where(place < _whole(third.to(tl.int32), PART), stride, 2 * stride))


@kernel
def rope_rotate(
    q_ptr,
    k_ptr,
    cos_ptr,
    sin_ptr,
    q_out_ptr,
    k_out_ptr,
    batches: tl.int64,
    width: tl.int64,
    size: tl.int64,
    rotated: tl.int64,
    q_rows: tl.int64,
    k_rows: tl.int64,
    q_batch_stride: tl.int64,
    q_row_stride: tl.int64,
    q_position_stride: tl.int64,
    k_batch_stride: tl.int64,
    k_row_stride: tl.int64,
    k_position_stride: tl.int64,
    q_out_batch_stride: tl.int64,
    q_out_row_stride: tl.int64,
    q_out_position_stride: tl.int64,
    k_out_batch_stride: tl.int64,
    k_out_row_stride: tl.int64,
    k_out_position_stride: tl.int64,
    plane_stride: tl.int64,
    table_batch_stride: tl.int64,
    table_position_stride: tl.int64,
    second: tl.int64,
    third: tl.int64,
    inverse: tl.int64,
    INTERLEAVED: tl.constexpr,
    SECTIONS: tl.constexpr,
    IN_PLACE: tl.constexpr,
    SIZE: tl.constexpr,
    ROTATED: tl.constexpr,
    VEC: tl.constexpr,
    PART: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A program takes one block of columns of all rows of a token. Tokens that may share a table are neighbours.

    A row has `width` columns, in heads of `size`, of which the first `rotated` turn. Rows are aligned to VEC elements,
    and the parts of a head and of a table to PART. With SECTIONS, the table's later planes take over at the columns
    `second` and `third`. `inverse` is 1 for the transpose of the rotation, which is its gradient, and else 0. With
    IN_PLACE the results overwrite the inputs, and one block holds a whole row.

    A row of several heads also has `size` and `rotated` as the constants SIZE and ROTATED, which are otherwise 0.
    Finding each column's place in its head would else take more instructions than rotating it.
    """
    SWAP: tl.constexpr = INTERLEAVED and PART > 1
    width, size = _whole(width.to(tl.int32), VEC), _whole(size.to(tl.int32), PART)
    rotated, inverse = _whole(rotated.to(tl.int32), PART), inverse.to(tl.int32)
    if SIZE > 0:
        size, rotated = SIZE, ROTATED
    blocks = tl.cdiv(width, COLUMNS)
    token = tl.program_id(0) // blocks
    batch, position = (token % batches.to(tl.int32)).to(tl.int64), (token // batches.to(tl.int32)).to(tl.int64)
    columns = tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = columns < width
    if SIZE > 0 and PART == 1:  # An unsigned remainder is cheaper, but hides from Triton which columns are neighbours.
        own = (columns.to(tl.uint32) % SIZE).to(tl.int32)
    else:
        own = columns if PART == VEC and VEC == 8 else columns % size
    if SIZE > 0 and SIZE == ROTATED:
        turning, in_table = inside, tl.full((1, COLUMNS), True, tl.int1)
    else:
        turning = inside & (own < rotated)
        in_table = turning
    if INTERLEAVED:
        leading = own % 2 == 0
        shift = tl.where(leading, 1, -1)
    else:
        front = _whole((rotated + 1 - inverse) // 2, PART)
        leading = own < front
        shift = tl.where(leading, rotated - front, -front)

    cos_at = own
    sin_at = own if SWAP else own + shift * inverse
    if SECTIONS:
        cos_at = _in_planes(cos_at, rotated // 2, second, third, plane_stride, PART)
        sin_at = _in_planes(sin_at, rotated // 2, second, third, plane_stride, PART)
    table = _whole(batch * table_batch_stride + position * table_position_stride, PART)
    cos = tl.load(cos_ptr + table + cos_at, mask=in_table, other=1.0).to(tl.float32)
    sin = tl.load(sin_ptr + table + sin_at, mask=in_table, other=0.0).to(tl.float32)
    if SWAP:
        sin = tl.where(inverse == 1, _swap_neighbours(sin), sin)
    sin = tl.where(leading == (inverse == 1), sin, -sin)

    # fmt: off
    _rotate(
        q_ptr + _whole(batch * q_batch_stride + position * q_position_stride, VEC), _whole(q_row_stride, VEC),
        q_out_ptr + _whole(batch * q_out_batch_stride + position * q_out_position_stride, VEC),
        _whole(q_out_row_stride, VEC), q_rows, columns, shift, inside, turning, cos, sin, SWAP, IN_PLACE, ROWS,
    )
    _rotate(
        k_ptr + _whole(batch * k_batch_stride + position * k_position_stride, VEC), _whole(k_row_stride, VEC),
        k_out_ptr + _whole(batch * k_out_batch_stride + position * k_out_position_stride, VEC),
        _whole(k_out_row_stride, VEC), k_rows, columns, shift, inside, turning, cos, sin, SWAP, IN_PLACE, ROWS,
    )
    # fmt: on


@triton.jit
def _rotate(
    x_ptr,
    x_stride,
    y_ptr,
    y_stride,
    height,
    columns,
    shift,
    inside,
    turning,
    cos,
    sin,
    SWAP: tl.constexpr,
    IN_PLACE: tl.constexpr,
    ROWS: tl.constexpr,
):
    for first in range(0, height, ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        live, starts = rows < height, x_ptr + rows * x_stride
        if not SWAP:  # These go first: `x` may have to change its layout, which waits for its load.
            partner = tl.load(starts + (columns + shift), mask=live & turning, other=0.0).to(tl.float32)
        x = tl.load(starts + columns, mask=live & inside, other=0.0).to(tl.float32)
        if SWAP:
            partner = tl.where(turning, _swap_neighbours(x), 0.0)
        y = tl.fma(x, cos, partner * sin)
        if IN_PLACE:  # Every lane must have read its partner before any overwrites it.
            tl.debug_barrier()
        tl.store(y_ptr + rows * y_stride + columns, y.to(y_ptr.dtype.element_ty), mask=live & inside)
