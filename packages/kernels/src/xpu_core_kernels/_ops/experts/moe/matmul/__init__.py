"""Matmuls of a sorted matrix's groups of rows, each with its own expert's matrix, in one launch."""

import functools

import torch
from torch import Tensor

from xpu_core_kernels._lib.device import device_of
from xpu_core_kernels._lib.layout import ceil_div
from xpu_core_kernels._lib.tiles import Tile
from xpu_core_kernels._ops.experts.moe.matmul import blocks, tiles
from xpu_core_kernels._ops.experts.moe.matmul.blocks import Access
from xpu_core_kernels._ops.experts.moe.matmul.kernels import (
    moe_matmul,
    moe_schedule,
    moe_transpose,
    moe_weight_gradient,
)

_SCHEDULE = Tile(1, 32, 1, whole_rows=False)
_TRANSPOSE = Tile(32, 64, 8, whole_rows=False, lanes=16)


def grouped(x: Tensor, matrices: Tensor, bounds: Tensor) -> Tensor:
    """The rows of each group `g` of `x`, times `matrices[g]`. Rows of no expert stay uninitialised."""
    y = x.new_empty((len(x), matrices.shape[2]))
    if not (len(x) and matrices.numel()):
        return y.zero_()
    x, transposed = x.contiguous(), _is_transposed(matrices)
    stored = matrices.mT if transposed else matrices if matrices.stride(2) == 1 else matrices.contiguous()
    run = functools.partial(_multiply, x, stored, y, bounds, transposed)
    device_of(x).run_first_built(("moe_matmul", x.dtype, transposed), tiles.usable(x, stored, y), run)
    return y


def _multiply(x: Tensor, stored: Tensor, y: Tensor, bounds: Tensor, transposed: bool, plan: tiles.Plan) -> None:
    device, (height, depth), count, width = device_of(x), x.shape, len(stored), y.shape[1]
    # Each group may end in a tile that it fills only in part.
    most = min(height // plan.rows + count, height)
    schedule = bounds.new_empty(4 + 4 * most)
    device.launch(moe_schedule, count, _SCHEDULE, (bounds, schedule), (count,), (plan.rows, plan.band))
    block = (plan.columns, plan.depth) if transposed else (plan.depth, plan.columns)
    operands = (
        blocks.sorted_matrix(x, plan.rows, plan.depth, plan.access),
        blocks.stack(stored, *block, plan.access),
        blocks.sorted_matrix(y, plan.rows, plan.columns // 2, plan.access),
        schedule,
    )
    programs = plan.programs or most * ceil_div(width, plan.columns)
    scalars = width, depth, stored.stride(0), stored.stride(1)
    device.launch(moe_matmul, programs, plan.tile, operands, scalars, (transposed, *_constants(plan)))


def empty_gradient(matrices: Tensor) -> Tensor:
    """An uninitialised gradient laid out like `matrices`, so that autograd can keep it without a copy."""
    count, height, width = matrices.shape
    strides = (height * width, 1, height) if _is_transposed(matrices) else (height * width, width, 1)
    return torch.empty_strided((count, height, width), strides, dtype=matrices.dtype, device=matrices.device)


def weight_gradient(dy: Tensor, x: Tensor, bounds: Tensor, matrices: Tensor) -> Tensor:
    """`dy.T @ x` over the rows of each group: the gradient of `matrices` in `y = x @ matrices[g].T`."""
    gradient = empty_gradient(matrices)
    if not (len(x) and gradient.numel()):
        return gradient.zero_()
    left, right, stored = (x, dy, gradient.mT) if _is_transposed(matrices) else (dy, x, gradient)
    left, right = left.contiguous(), right.contiguous()
    run = functools.partial(_sum_groups, left, right, stored, bounds)
    device_of(x).run_first_built(("moe_weight_gradient", x.dtype), tiles.usable(left, right, stored), run)
    return gradient


def _sum_groups(left: Tensor, right: Tensor, stored: Tensor, bounds: Tensor, plan: tiles.Plan) -> None:
    device, (count, height, width) = device_of(left), stored.shape
    if plan.access is Access.BLOCK_IO:
        left = _transposed(left, bounds, count, plan.depth)
    operands = (
        blocks.sorted_matrix(left, plan.depth, plan.rows, plan.access),
        blocks.sorted_matrix(right, plan.depth, plan.columns, plan.access),
        blocks.stack(stored, plan.rows, plan.columns // 2, plan.access),
        bounds,
    )
    programs = plan.programs or count * ceil_div(height, plan.rows) * ceil_div(width, plan.columns)
    scalars = count, height, width, left.stride(0)
    device.launch(moe_weight_gradient, programs, plan.tile, operands, scalars, (plan.band, *_constants(plan)))


def _transposed(x: Tensor, bounds: Tensor, count: int, depth: int) -> Tensor:
    """`x.T`, with each group padded to a multiple of `depth`. 2D block loads transpose only a dot's second factor."""
    height, width = x.shape
    length = (height // depth + count) * depth
    result, programs = x.new_empty((width, length)), count * ceil_div(width, _TRANSPOSE.columns)
    constants = depth, _TRANSPOSE.columns
    device_of(x).launch(moe_transpose, programs, _TRANSPOSE, (x, result, bounds), (width, length), constants)
    return result


def _is_transposed(matrices: Tensor) -> bool:
    return matrices.stride(1) == 1 and matrices.stride(2) != 1


def _constants(plan: tiles.Plan) -> tuple[int, ...]:
    return plan.rows, plan.columns, plan.depth, plan.stages, int(plan.access), plan.programs
