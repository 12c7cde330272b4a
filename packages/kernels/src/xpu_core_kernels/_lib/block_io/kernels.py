"""A block of a matrix in one piece, transposed with T. Outside the matrix, a load gives zeros."""

import triton
import triton.language as tl

# Triton 3.3 has only block pointers, and 3.9 only descriptors.
if hasattr(tl, "make_tensor_descriptor"):

    @triton.jit
    def load_2d(base, height, width, stride, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr, T: tl.constexpr):
        block = tl.make_tensor_descriptor(base, [height, width], [stride, 1], [ROWS, COLUMNS]).load([row, column])
        return tl.trans(block) if T else block

    @triton.jit
    def store_2d(base, height, width, stride, row, column, block):
        matrix = tl.make_tensor_descriptor(base, [height, width], [stride, 1], [block.shape[0], block.shape[1]])
        matrix.store([row, column], block)

else:

    @triton.jit
    def load_2d(base, height, width, stride, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr, T: tl.constexpr):
        if T:
            place = tl.make_block_ptr(base, (width, height), (1, stride), (column, row), (COLUMNS, ROWS), (0, 1))
        else:
            place = tl.make_block_ptr(base, (height, width), (stride, 1), (row, column), (ROWS, COLUMNS), (1, 0))
        return tl.load(place, boundary_check=(0, 1), padding_option="zero")

    @triton.jit
    def store_2d(base, height, width, stride, row, column, block):
        place = tl.make_block_ptr(base, (height, width), (stride, 1), (row, column), block.shape, (1, 0))
        tl.store(place, block, boundary_check=(0, 1))
