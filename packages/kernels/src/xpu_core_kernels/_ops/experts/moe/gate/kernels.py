"""The gated unit between an expert's two projections, forward and backward."""

import triton.language as tl

from xpu_core_kernels._lib.activations import gate_and_slope
from xpu_core_kernels._lib.kernels import columns_inside, kernel, load_block, row_sum, store_block


@kernel
def moe_gate_forward(
    projected_ptr,
    product_ptr,
    bounds_ptr,
    count: tl.int64,
    width: tl.int64,
    blocks: tl.int64,
    ACTIVATION: tl.constexpr,
    COLUMNS: tl.constexpr,
    VEC: tl.constexpr,
):
    row = (tl.program_id(0) // blocks.to(tl.int32)).to(tl.int64)
    start = (tl.program_id(0) % blocks.to(tl.int32)).to(tl.int64) * COLUMNS
    mask = columns_inside(width, start, COLUMNS, VEC) & (row < tl.load(bounds_ptr + count))
    gate = load_block(projected_ptr, 2 * row, width, start, mask, VEC)
    up = load_block(projected_ptr, 2 * row + 1, width, start, mask, VEC)
    opening, _ = gate_and_slope(gate, projected_ptr, ACTIVATION)
    store_block(product_ptr, row, width, start, mask, gate * opening * up, VEC)


@kernel
def moe_gate_backward(
    dproduct_ptr,
    projected_ptr,
    weights_ptr,
    rows_ptr,
    bounds_ptr,
    dprojected_ptr,
    dweights_ptr,
    product_ptr,
    count: tl.int64,
    width: tl.int64,
    ACTIVATION: tl.constexpr,
    COLUMNS: tl.constexpr,
    VEC: tl.constexpr,
):
    """A program takes one choice. An unused row of `dprojected` gets zeros, since anomaly detection would read it."""
    choice = tl.program_id(0)
    row = tl.load(rows_ptr + choice).to(tl.int64)
    is_used = row < tl.load(bounds_ptr + count)
    weight = tl.where(is_used, tl.load(weights_ptr + choice).to(tl.float32), 0.0)
    dweight = tl.zeros((1, COLUMNS), tl.float32)
    for start in range(0, width, COLUMNS):
        inside = columns_inside(width, start, COLUMNS, VEC)
        mask = inside & is_used
        gate = load_block(projected_ptr, 2 * row, width, start, mask, VEC)
        up = load_block(projected_ptr, 2 * row + 1, width, start, mask, VEC)
        opening, slope = gate_and_slope(gate, projected_ptr, ACTIVATION)
        product = gate * opening * up
        if dproduct_ptr is not None:
            dproduct = load_block(dproduct_ptr, row, width, start, mask, VEC)
            dweight += dproduct * product
            if dprojected_ptr is not None:
                dproduct *= weight
                store_block(dprojected_ptr, 2 * row, width, start, inside, dproduct * up * (opening + slope), VEC)
                store_block(dprojected_ptr, 2 * row + 1, width, start, inside, dproduct * (gate * opening), VEC)
        if product_ptr is not None:
            store_block(product_ptr, row, width, start, mask, weight * product, VEC)
    if dweights_ptr is not None:
        total = tl.where(row < tl.load(bounds_ptr + count + 1), row_sum(dweight), float("nan"))
        tl.store(dweights_ptr + choice, total.to(dweights_ptr.dtype.element_ty))
