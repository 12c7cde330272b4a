"""Each activation is `a * p(a)`, where `p` is a distribution function."""

import triton
import triton.language as tl

from xpu_core_kernels._lib.kernels import columns_inside, exp, kernel, load_block, row_sum, sigmoid, store_block

_GELU, _GELU_TANH = tl.constexpr(1), tl.constexpr(2)
_LINEAR = tl.constexpr(1.5957691216057308)  # 2 * sqrt(2 / pi)
_CUBIC = tl.constexpr(0.07135481627260025)  # 0.044715 times that
_ROOT_OF_HALF = tl.constexpr(0.7071067811865476)
_NORMAL_PEAK = tl.constexpr(0.3989422804014327)  # 1 / sqrt(2 * pi)


@triton.jit
def _distribution(a, like, ACTIVATION: tl.constexpr):
    """`p(a)` and its derivative."""
    if ACTIVATION == _GELU:
        p, density = 0.5 + 0.5 * tl.erf(a * _ROOT_OF_HALF), _NORMAL_PEAK * exp(-0.5 * a * a, like)
    else:
        p, density = sigmoid(a * (_LINEAR + _CUBIC * a * a) if ACTIVATION == _GELU_TANH else a, like)
        if ACTIVATION == _GELU_TANH:
            density *= _LINEAR + 3.0 * _CUBIC * a * a
    return p, density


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
    p, _ = _distribution(gate, projected_ptr, ACTIVATION)
    store_block(product_ptr, row, width, start, mask, gate * p * up, VEC)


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
        p, density = _distribution(gate, projected_ptr, ACTIVATION)
        product = gate * p * up
        if dproduct_ptr is not None:
            dproduct = load_block(dproduct_ptr, row, width, start, mask, VEC)
            dweight += dproduct * product
            if dprojected_ptr is not None:
                dproduct *= weight
                store_block(dprojected_ptr, 2 * row, width, start, inside, dproduct * up * (p + gate * density), VEC)
                store_block(dprojected_ptr, 2 * row + 1, width, start, inside, dproduct * (gate * p), VEC)
        if product_ptr is not None:
            store_block(product_ptr, row, width, start, mask, weight * product, VEC)
    if dweights_ptr is not None:
        total = tl.where(row < tl.load(bounds_ptr + count + 1), row_sum(dweight), float("nan"))
        tl.store(dweights_ptr + choice, total.to(dweights_ptr.dtype.element_ty))
