"""Loads and stores of a matmul's blocks, in each of the ways that hardware has. Outside a matrix, loads give zeros.

A matrix is either one of a stack, or the `height` rows from `start` of a sorted matrix. Widths and strides are
specialised, since that is the only proof of alignment that Intel's Triton 3.3 takes.
"""

import importlib.util

import triton
import triton.language as tl

from xpu_core_kernels._lib.block_io.kernels import load_2d, store_2d

POINTERS = tl.constexpr(0)
BLOCK_IO = tl.constexpr(1)
"""Intel's 2D block messages."""
TMA = tl.constexpr(2)
"""NVIDIA's copy engine. The matrix is then a descriptor that the host made."""

HAS_TMA = importlib.util.find_spec("triton.tools.ragged_tma") is not None
if HAS_TMA:
    from triton.tools.ragged_tma import load_ragged, store_ragged
else:
    load_ragged = store_ragged = None


@triton.jit
def _pointers(base, height, width, stride, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows, columns = row + tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
    return base + rows.to(tl.int64) * stride + columns, (rows < height) & (columns < width)


@triton.jit
def load_matrix(
    base,
    height,
    width,
    stride,
    row,
    column,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    T: tl.constexpr,
    ACCESS: tl.constexpr,
):
    if ACCESS == BLOCK_IO:
        block = load_2d(base, height, width, stride, row, column, ROWS, COLUMNS, T)
    else:
        pointers, mask = _pointers(base, height, width, stride, row, column, ROWS, COLUMNS)
        block = tl.load(pointers, mask=mask, other=0.0)
        block = tl.trans(block) if T else block
    return block


@triton.jit
def store_matrix(base, height, width, stride, row, column, block, ACCESS: tl.constexpr):
    if ACCESS == BLOCK_IO:
        store_2d(base, height, width, stride, row, column, block.to(base.dtype.element_ty))
    else:
        pointers, mask = _pointers(base, height, width, stride, row, column, block.shape[0], block.shape[1])
        tl.store(pointers, block.to(base.dtype.element_ty), mask=mask)


@triton.jit
def load_sorted(
    matrix,
    start,
    height,
    width,
    row,
    column,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    T: tl.constexpr,
    ACCESS: tl.constexpr,
):
    """The block of ROWS by COLUMNS at `row` and `column`, or with T its transpose."""
    if ACCESS == TMA:
        block = load_ragged(matrix, start, height, [row, column])
        block = tl.trans(block) if T else block
    else:
        block = load_matrix(
            matrix + start.to(tl.int64) * width, height, width, width, row, column, ROWS, COLUMNS, T, ACCESS
        )
    return block


@triton.jit
def load_stacked(
    stack,
    index,
    spacing,
    height,
    width,
    stride,
    row,
    column,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    T: tl.constexpr,
    ACCESS: tl.constexpr,
):
    if ACCESS == TMA:
        block = stack.load([index, row, column]).reshape(ROWS, COLUMNS)
        block = tl.trans(block) if T else block
    else:
        block = load_matrix(
            stack + index.to(tl.int64) * spacing, height, width, stride, row, column, ROWS, COLUMNS, T, ACCESS
        )
    return block


@triton.jit
def _halves(block):
    """A store by TMA passes through shared memory. Half a block at a time leaves room for one more stage of loads."""
    return block.reshape(block.shape[0], 2, block.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def store_sorted(matrix, start, height, width, row, column, block, ACCESS: tl.constexpr):
    if ACCESS == TMA:
        left, right = _halves(block.to(matrix.dtype))
        store_ragged(matrix, start, height, [row, column], left)
        store_ragged(matrix, start, height, [row, column + left.shape[1]], right)
    else:
        store_matrix(matrix + start.to(tl.int64) * width, height, width, width, row, column, block, ACCESS)


@triton.jit
def store_stacked(stack, index, height, width, row, column, block, ACCESS: tl.constexpr):
    """The stack is contiguous."""
    if ACCESS == TMA:
        left, right = _halves(block.to(stack.dtype))
        stack.store([index, row, column], left.reshape(1, left.shape[0], left.shape[1]))
        stack.store([index, row, column + left.shape[1]], right.reshape(1, left.shape[0], left.shape[1]))
    else:
        store_matrix(stack + index.to(tl.int64) * height * width, height, width, width, row, column, block, ACCESS)
