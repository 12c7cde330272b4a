"""The norm and the rotation of a new token's queries and keys, and the write of its keys and values to the cache."""

import triton
import triton.language as tl

from xpu_core_kernels._lib.kernels import kernel
from xpu_core_kernels._ops.norms.kernels import fused_norm_factor, load_for_fused_norm


@triton.jit
def _write_head(
    x_ptr,
    y_ptr,
    norm,
    cos_ptr,
    sin_ptr,
    table,
    columns,
    SIZE: tl.constexpr,
    ROTATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):
    """The rotation is linear, so the norm's factor can come after it."""
    y, squares = load_for_fused_norm(x_ptr, norm, columns, columns < SIZE)
    if cos_ptr is not None:
        turning = columns < ROTATED
        leading = columns % 2 == 0 if INTERLEAVED else columns < ROTATED // 2
        distance = 1 if INTERLEAVED else ROTATED // 2
        partners = load_for_fused_norm(x_ptr, norm, columns + tl.where(leading, distance, -distance), turning)[0]
        cos = tl.load(cos_ptr + table + columns, mask=turning, other=1.0).to(tl.float32)
        sin = tl.load(sin_ptr + table + columns, mask=turning, other=0.0).to(tl.float32)
        y = y * cos + partners * tl.where(leading, -sin, sin)
    y *= fused_norm_factor(norm, squares, SIZE)
    tl.store(y_ptr + columns, y.to(y_ptr.dtype.element_ty), mask=columns < SIZE)


@kernel
def cache_append(
    q_ptr,
    k_ptr,
    v_ptr,
    cos_ptr,
    sin_ptr,
    q_norm,
    k_norm,
    position_ptr,
    q_out_ptr,
    keys_ptr,
    values_ptr,
    heads: tl.int64,
    cache_heads: tl.int64,
    capacity: tl.int64,
    position_stride: tl.int64,
    table_stride: tl.int64,
    q_batch_stride: tl.int64,
    q_head_stride: tl.int64,
    k_batch_stride: tl.int64,
    k_head_stride: tl.int64,
    v_batch_stride: tl.int64,
    v_head_stride: tl.int64,
    key_batch_stride: tl.int64,
    key_head_stride: tl.int64,
    key_stride: tl.int64,
    value_batch_stride: tl.int64,
    value_head_stride: tl.int64,
    value_stride: tl.int64,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    ROTATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A program takes one head of one sequence: of the cache, or after those of the queries."""
    all_heads = (cache_heads + heads).to(tl.int32)
    batch, head = (tl.program_id(0) // all_heads).to(tl.int64), (tl.program_id(0) % all_heads).to(tl.int64)
    table, columns = batch * table_stride, tl.arange(0, COLUMNS)[None, :]
    if head < cache_heads:
        position = tl.load(position_ptr + batch * position_stride).to(tl.int32)
        v = tl.load(v_ptr + batch * v_batch_stride + head * v_head_stride + columns, mask=columns < VALUE_SIZE)
        slot = (position % capacity.to(tl.int32) + capacity.to(tl.int32)) % capacity.to(tl.int32)
        k_ptr += batch * k_batch_stride + head * k_head_stride
        keys_ptr += batch * key_batch_stride + head * key_head_stride + slot * key_stride
        _write_head(k_ptr, keys_ptr, k_norm, cos_ptr, sin_ptr, table, columns, SIZE, ROTATED, INTERLEAVED)
        values_ptr += batch * value_batch_stride + head * value_head_stride + slot * value_stride
        tl.store(values_ptr + columns, v.to(values_ptr.dtype.element_ty), mask=columns < VALUE_SIZE)
    else:
        q_ptr += batch * q_batch_stride + (head - cache_heads) * q_head_stride
        q_out_ptr += (batch * heads + head - cache_heads) * SIZE
        _write_head(q_ptr, q_out_ptr, q_norm, cos_ptr, sin_ptr, table, columns, SIZE, ROTATED, INTERLEAVED)
