"""A counting sort with a program for each group, and the copies that follow it. None needs an atomic."""

import triton
import triton.language as tl

from xpu_core_kernels._lib.kernels import columns_inside, kernel, load_block, store_block


@triton.jit
def _groups(experts_ptr, index, choices, count):
    """The group of each choice at `index`. Past the last choice, it is a number beyond the last group."""
    ids = tl.load(experts_ptr + index, mask=index < choices, other=0).to(tl.int64)
    groups = tl.where((ids < 0) | (ids > count), count + 1, ids)
    return tl.where(index < choices, groups, count + 2).to(tl.int32)


@kernel
def moe_sort(experts_ptr, rows_ptr, bounds_ptr, choices: tl.int64, count: tl.int64, BLOCK: tl.constexpr):
    group, length = tl.program_id(0), choices.to(tl.int32)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, length, BLOCK):
        earlier += (_groups(experts_ptr, start + tl.arange(0, BLOCK), length, count) < group).to(tl.int32)
    row = tl.sum(earlier, 0)
    tl.store(bounds_ptr + group, row)
    tl.store(bounds_ptr + count + 2, length, mask=group == 0)
    for start in range(0, length, BLOCK):
        index = start + tl.arange(0, BLOCK)
        own = (_groups(experts_ptr, index, length, count) == group).to(tl.int32)
        tl.store(rows_ptr + index, row + tl.cumsum(own, 0) - 1, mask=own != 0)
        row += tl.sum(own, 0)


@triton.jit
def _locate(blocks, COLUMNS: tl.constexpr):
    program = tl.program_id(0)
    return (program // blocks.to(tl.int32)).to(tl.int64), (program % blocks.to(tl.int32)).to(tl.int64) * COLUMNS


@kernel
def moe_spread(
    x_ptr,
    sorted_ptr,
    rows_ptr,
    bounds_ptr,
    count: tl.int64,
    k: tl.int64,
    width: tl.int64,
    blocks: tl.int64,
    stride: tl.int64,
    COLUMNS: tl.constexpr,
    VEC: tl.constexpr,
):
    token, start = _locate(blocks, COLUMNS)
    mask, used = columns_inside(width, start, COLUMNS, VEC), tl.load(bounds_ptr + count)
    values = load_block(x_ptr, token, stride, start, mask, VEC)
    for choice in range(k):
        row = tl.load(rows_ptr + token * k + choice)
        store_block(sorted_ptr, row, width, start, mask & (row < used), values, VEC)


@kernel
def moe_combine(
    sorted_ptr,
    weights_ptr,
    y_ptr,
    rows_ptr,
    bounds_ptr,
    count: tl.int64,
    k: tl.int64,
    width: tl.int64,
    blocks: tl.int64,
    COLUMNS: tl.constexpr,
    VEC: tl.constexpr,
):
    token, start = _locate(blocks, COLUMNS)
    mask = columns_inside(width, start, COLUMNS, VEC)
    used, valid = tl.load(bounds_ptr + count), tl.load(bounds_ptr + count + 1)
    total = tl.zeros((1, COLUMNS), tl.float32)
    for choice in range(k):
        row = tl.load(rows_ptr + token * k + choice)
        weight = 1.0 if weights_ptr is None else tl.load(weights_ptr + token * k + choice).to(tl.float32)
        weight = tl.where(row < used, weight, tl.where(row < valid, 0.0, float("nan")))
        total += weight * load_block(sorted_ptr, row, width, start, mask & (row < used), VEC)
    store_block(y_ptr, token, width, start, mask, total, VEC)
