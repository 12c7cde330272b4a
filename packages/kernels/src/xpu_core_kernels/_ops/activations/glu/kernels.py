"""GEGLU and SwiGLU. Both are `a * sigmoid(u(a)) * b`, because `(1 + tanh(u / 2)) / 2` is `sigmoid(u)`."""

import triton
import triton.language as tl

from xpu_core_kernels._lib.kernels import (
    bulk_width,
    columns_inside,
    divide,
    exp,
    kernel,
    load_block,
    row_ends,
    store_block,
)

_LINEAR = tl.constexpr(1.5957691216057308)  # 2 * sqrt(2 / pi)
_CUBIC = tl.constexpr(0.07135481627260025)  # 0.044715 times that


@triton.jit
def _locate(blocks, COLUMNS: tl.constexpr):
    program = tl.program_id(0)
    return (program // blocks.to(tl.int32)).to(tl.int64), (program % blocks.to(tl.int32)).to(tl.int64) * COLUMNS


@triton.jit
def _sigmoid(a, like, GELU: tl.constexpr):
    """sigmoid(u), and its derivative by u. Neither overflows or cancels."""
    u = a * (_LINEAR + _CUBIC * a * a) if GELU else a
    small = exp(-tl.abs(u), like)
    upper = divide(1.0, 1.0 + small) if like.dtype.element_ty == tl.float32 else 1.0 / (1.0 + small)
    lower = small * upper
    return tl.where(u < 0.0, lower, upper), lower * upper


@triton.jit
def _forward(a_ptr, b_ptr, y_ptr, row, width, a_stride, b_stride, start, mask, GELU: tl.constexpr, VEC: tl.constexpr):
    a = load_block(a_ptr, row, a_stride, start, mask, VEC)
    b = load_block(b_ptr, row, b_stride, start, mask, VEC)
    gate, _ = _sigmoid(a, y_ptr, GELU)
    store_block(y_ptr, row, width, start, mask, a * gate * b, VEC)


@kernel
def glu_forward(
    a_ptr,
    b_ptr,
    y_ptr,
    width: tl.int64,
    blocks: tl.int64,
    a_stride: tl.int64,
    b_stride: tl.int64,
    GELU: tl.constexpr,
    COLUMNS: tl.constexpr,
    VEC: tl.constexpr,
    ENDS: tl.constexpr,
):
    row, start = _locate(blocks, COLUMNS)
    mask = columns_inside(bulk_width(width, ENDS), start, COLUMNS, VEC)
    _forward(a_ptr, b_ptr, y_ptr, row, width, a_stride, b_stride, start, mask, GELU, VEC)
    if ENDS:  # noqa: SIM102
        if start == 0:
            at_ends, in_ends = row_ends(row, True, width, width)
            _forward(a_ptr, b_ptr, y_ptr, row, width, a_stride, b_stride, at_ends, in_ends, GELU, 1)


@triton.jit
def _backward(
    dy_ptr,
    a_ptr,
    b_ptr,
    da_ptr,
    db_ptr,
    y_ptr,
    row,
    width,
    dy_stride,
    a_stride,
    b_stride,
    start,
    mask,
    GELU: tl.constexpr,
    VEC: tl.constexpr,
):
    dy = load_block(dy_ptr, row, dy_stride, start, mask, VEC)
    a = load_block(a_ptr, row, a_stride, start, mask, VEC)
    b = load_block(b_ptr, row, b_stride, start, mask, VEC)
    gate, slope = _sigmoid(a, dy_ptr, GELU)
    slope *= a
    if GELU:
        slope *= _LINEAR + 3.0 * _CUBIC * a * a
    store_block(da_ptr, row, width, start, mask, dy * b * (gate + slope), VEC)
    store_block(db_ptr, row, width, start, mask, dy * (a * gate), VEC)
    if y_ptr is not None:
        store_block(y_ptr, row, width, start, mask, a * gate * b, VEC)


@kernel
def glu_backward(
    dy_ptr,
    a_ptr,
    b_ptr,
    da_ptr,
    db_ptr,
    y_ptr,
    width: tl.int64,
    blocks: tl.int64,
    dy_stride: tl.int64,
    a_stride: tl.int64,
    b_stride: tl.int64,
    GELU: tl.constexpr,
    COLUMNS: tl.constexpr,
    VEC: tl.constexpr,
    ENDS: tl.constexpr,
):
    """With `y_ptr`, it gives the forward pass's result again."""
    row, start = _locate(blocks, COLUMNS)
    mask = columns_inside(bulk_width(width, ENDS), start, COLUMNS, VEC)
    # fmt: off
    _backward(
        dy_ptr, a_ptr, b_ptr, da_ptr, db_ptr, y_ptr, row, width, dy_stride, a_stride, b_stride, start, mask, GELU, VEC
    )
    if ENDS:  # noqa: SIM102
        if start == 0:
            at_ends, in_ends = row_ends(row, True, width, width)
            _backward(
                dy_ptr, a_ptr, b_ptr, da_ptr, db_ptr, y_ptr, row, width, dy_stride, a_stride, b_stride,
                at_ends, in_ends, GELU, 1,
            )
    # fmt: on
