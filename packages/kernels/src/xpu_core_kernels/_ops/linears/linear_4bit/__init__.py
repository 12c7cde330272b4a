"""A linear layer whose weight is in bitsandbytes' NF4 or FP4."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from xpu_core_kernels._lib import autocast, bundles
from xpu_core_kernels._lib.checks import check_float, check_tensor, check_vector, last_size
from xpu_core_kernels._lib.device import device_of
from xpu_core_kernels._lib.errors import InputError
from xpu_core_kernels._lib.layout import as_matrix, ceil_div
from xpu_core_kernels._lib.operator import define
from xpu_core_kernels._lib.public import formula_of, public
from xpu_core_kernels._lib.sharding import has_dtensor, on_shards
from xpu_core_kernels._lib.tiles import Tile
from xpu_core_kernels._ops.linears.few_rows import launch
from xpu_core_kernels._ops.linears.linear_4bit.kernels import dequantize_4bit
from xpu_core_kernels._ops.linears.tiles import MAX_ROWS
from xpu_core_kernels._ops.linears.weights import CHUNK, Weight4bit, as_argument, is_aligned


@public
def linear_4bit(x: Tensor, packed: Tensor, quant_state: Any, bias: Tensor | None = None) -> Tensor:
    """`linear(x, dequantize_4bit(packed, quant_state), bias)`, in the dtype of `x`. The weight gets no gradient.

    Up to 32 rows are multiplied straight from the packed weight. For more, and in the backward pass, it is dequantized
    for the time of the product.

    Args:
        x: (..., inputs).
        packed: The `weight` of a `bitsandbytes.nn.Linear4bit`, or the first result of `quantize_4bit`.
        quant_state: Its `QuantState`: NF4 or FP4, with plain or nested scales.
        bias: (outputs,).
    """
    op = "linear_4bit"
    if has_dtensor(x, bias):
        return on_shards(op, lambda x, bias: linear_4bit(x, packed, quant_state, bias), ".", (x, "."), (bias, "."))
    check_float(op, "x", x)
    check_tensor(op, "packed", packed, x)
    weight = Weight4bit.of(packed, quant_state)
    if last_size(op, "x", x) != weight.depth:
        raise InputError(
            f"{op}: x has shape {tuple(x.shape)} and the weight {weight.shape}; pass (..., {weight.depth})."
        )
    check_vector(op, "bias", bias, weight.height, x)
    x = autocast.operand(x)
    return product_4bit(x, None if bias is None else bias.to(x.dtype), weight)


@formula_of("linear_4bit")
def _linear_4bit_formula(x: Tensor, packed: Tensor, quant_state: Any, bias: Tensor | None = None) -> Tensor:
    weight = Weight4bit.of(packed, quant_state).dequantized(x.dtype).to(x.device)
    return functional.linear(x, weight, None if bias is None else bias.to(x.dtype))


def _allocate_matrix(weight: Weight4bit, dtype: torch.dtype) -> Tensor:
    return weight.packed.new_empty(weight.shape, dtype=dtype)


def _dequantize(weight: Weight4bit, dtype: torch.dtype) -> Tensor:
    result, matrix = _allocate_matrix(weight, dtype), as_argument(weight)
    if result.numel():
        device, aligned = device_of(result), is_aligned(matrix, weight.depth)
        # A lane takes one chunk, or without alignment two elements.
        lanes = 32 if device.target is None else 16
        tile = Tile(4, lanes * (CHUNK if aligned else 2), warps=4, whole_rows=False, lanes=lanes)
        programs = ceil_div(weight.height, tile.rows) * ceil_div(weight.depth, tile.columns)
        device.launch(
            dequantize_4bit,
            programs,
            tile,
            (matrix, result),
            (),
            (weight.depth, aligned, tile.rows, tile.columns, lanes),
        )
    return result


def _allocate(x: Tensor, bias: Tensor | None, weight: Weight4bit) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.height))


def _forward(x: Tensor, bias: Tensor | None, weight: Weight4bit) -> Tensor:
    if math.prod(x.shape[:-1]) <= MAX_ROWS:
        return launch.project(x, [launch.Projection(weight, bias)], None, None)[0]
    y, matrix = _allocate(x, bias, weight), _dequantize(weight, x.dtype).t()
    if bias is None:
        torch.mm(as_matrix(x), matrix, out=as_matrix(y))
    else:
        torch.addmm(bias, as_matrix(x), matrix, out=as_matrix(y))
    return y


def _save(ctx: Any, y: Tensor, x: Tensor, bias: Tensor | None, weight: Weight4bit) -> None:
    bundles.save(ctx, weight)


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None]:
    (weight,), (want_x, want_bias, *_) = bundles.saved(ctx), ctx.needs_input_grad
    return dy @ dequantize(weight, dy.dtype) if want_x else None, as_matrix(dy).sum(0) if want_bias else None


dequantize = define("dequantize_4bit", _dequantize, _allocate_matrix)
product_4bit = define("linear_4bit", _forward, _allocate, _save, _backward)
