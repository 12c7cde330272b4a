"""The launches behind `project` and `project_gated`. Adapters take one more, for all of their first products."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from xpu_core_kernels._lib.activations import ACTIVATIONS
from xpu_core_kernels._lib.device import device_of
from xpu_core_kernels._lib.layout import as_matrix, ceil_div, dense
from xpu_core_kernels._ops.linears import tiles
from xpu_core_kernels._ops.linears.few_rows.kernels import few_rows_gated, few_rows_project
from xpu_core_kernels._ops.linears.lora import Adapter
from xpu_core_kernels._ops.linears.weights import Matrix, Weight4bit, as_argument, is_aligned
from xpu_core_kernels._ops.norms.rms_norm import FusedNorm, Norm


class Projection(NamedTuple):
    """A linear layer. Its adapter has no dropout, and may have another dtype."""

    weight: Tensor | Weight4bit
    bias: Tensor | None = None
    adapter: Adapter | None = None


class Layer(NamedTuple):
    """A projection as a kernel's argument."""

    matrix: Matrix
    bias_ptr: Tensor | None = None
    low_ptr: Tensor | None = None
    """The product of the input with the adapter's first matrix, in float32."""
    up_ptr: Tensor | None = None
    rank: int | None = None
    scale: float | None = None


def empty_result(x: Tensor, projection: Projection) -> Tensor:
    return x.new_empty((*x.shape[:-1], projection.weight.shape[0]))


def project(x: Tensor, projections: Sequence[Projection], norm: Norm | None, residual: Tensor | None) -> list[Tensor]:
    results = [empty_result(x, each) for each in projections]
    if any(each.numel() for each in results):
        x, fused_norm, layers = _prepare(x, projections, norm)
        _project(x, fused_norm, layers, dense(residual), results)
    return results


def project_gated(x: Tensor, gate: Projection, up: Projection, activation: str, norm: Norm | None) -> Tensor:
    y = empty_result(x, gate)
    if y.numel():
        x, fused_norm, layers = _prepare(x, (gate, up), norm)
        plan, constants = _plan(x, layers, gated=True)
        programs = ceil_div(len(x), plan.tokens) * ceil_div(y.shape[-1], plan.outs)
        constants = (ACTIVATIONS[activation].code, *constants)
        device_of(x).launch(few_rows_gated, programs, plan.tile, (x, fused_norm, *layers, y), (len(x),), constants)
    return y


def _prepare(
    x: Tensor, projections: Sequence[Projection], norm: Norm | None
) -> tuple[Tensor, FusedNorm | None, tuple[Layer, ...]]:
    """The input as a matrix, what is left to do of the norm, and the layers with their adapters' first products."""
    x, fused_norm = as_matrix(x).contiguous(), None
    if norm is not None and len(x) == 1:
        fused_norm = norm.as_argument()
    elif norm is not None:  # Every program would repeat the norm of all rows, which costs more than a launch.
        x = norm.apply(x)
    layers, downs, lows = [], [], []
    for weight, bias, adapter in projections:
        if adapter is None or not adapter.up.numel():
            layers.append(Layer(as_argument(weight), dense(bias)))
            continue
        rank = len(adapter.down)
        downs.append(Layer(as_argument(adapter.down)))
        lows.append(x.new_empty((len(x), rank), dtype=torch.float32))
        layers.append(Layer(as_argument(weight), dense(bias), lows[-1], adapter.up.contiguous(), rank, adapter.scale))
    if downs:
        _project(x, fused_norm, tuple(downs), None, lows)
    return x, fused_norm, tuple(layers)


def _project(
    x: Tensor, norm: FusedNorm | None, layers: tuple[Layer, ...], residual: Tensor | None, results: list[Tensor]
) -> None:
    plan, constants = _plan(x, layers, gated=False)
    programs = ceil_div(len(x), plan.tokens) * sum(ceil_div(layer.matrix.height, plan.outs) for layer in layers)
    tensors = x, residual, norm, layers, tuple(results)
    device_of(x).launch(few_rows_project, programs, plan.tile, tensors, (len(x),), constants)


def _plan(x: Tensor, layers: Sequence[Layer], gated: bool) -> tuple[tiles.Plan, tuple[int, ...]]:
    """The plan, and the constants that both kernels end with."""
    (rows, depth), matrices = x.shape, [layer.matrix for layer in layers]
    aligned = all(is_aligned(matrix, depth) for matrix in matrices)
    tokens = min(tiles.token_tile(rows, x, matrix.ptr) for matrix in matrices)
    quantized = all(matrix.table_ptr is not None for matrix in matrices)
    height = sum(matrix.height for matrix in matrices)
    plan = tiles.plan_for(x, tiles.Problem(tokens, height, depth, quantized, aligned, gated))
    return plan, (depth, plan.tokens, aligned, *plan.constants, plan.splits)
