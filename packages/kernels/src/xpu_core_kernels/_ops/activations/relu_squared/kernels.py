"""Squared ReLU of a dense tensor, taken as one long row."""

import triton
import triton.language as tl

from xpu_core_kernels._lib.kernels import columns_inside, kernel, load_block, store_block


@triton.jit
def _block(x_ptr, dy_ptr, out_ptr, start, mask):
    x = load_block(x_ptr, 0, 0, start, mask, 8)
    other = x if dy_ptr is None else 2.0 * load_block(dy_ptr, 0, 0, start, mask, 8)
    store_block(out_ptr, 0, 0, start, mask, tl.where(x <= 0.0, 0.0, x * other), 8)


@kernel
def relu_squared_map(x_ptr, dy_ptr, out_ptr, elements: tl.int64, COLUMNS: tl.constexpr):
    """With `dy_ptr`, it gives the gradient. The first program also takes what is left after the last whole vector."""
    start, bulk = tl.program_id(0).to(tl.int64) * COLUMNS, elements // 8 * 8
    _block(x_ptr, dy_ptr, out_ptr, start, columns_inside(bulk, start, COLUMNS, 8))
    if start == 0:
        _block(x_ptr, dy_ptr, out_ptr, bulk, columns_inside(elements, bulk, 8, 1))
