"""The products of a 4-bit layer with one adapter, outside of autograd.

The weight is dequantized for each product anyway, so the same launch adds the adapter to it. The layer then costs one
plain product each way, and the adapter makes no pass over its output.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from xpu_core_kernels._lib.device import device_of
from xpu_core_kernels._lib.layout import ceil_div
from xpu_core_kernels._lib.tiles import Tile
from xpu_core_kernels._ops.linears.linear_4bit import dequantize
from xpu_core_kernels._ops.linears.lora_4bit.kernels import merge_4bit
from xpu_core_kernels._ops.linears.weights import Matrix, Weight4bit, as_argument, is_aligned

_MOST_MERGED_RANK = 128
"""Each tile of the weight reads its part of both factors, which at higher ranks costs more than merging saves."""
_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
"""Those of a float32 that the dtype lacks."""
_CUDA_TILE = Tile(32, 128, warps=4, whole_rows=False)
_INTEL_TILE = Tile(32, 128, warps=16, whole_rows=False, lanes=16)
_CPU_TILE = Tile(16, 64, warps=1, whole_rows=False)


class Factors(NamedTuple):
    """An adapter in the dtype of the products. `up` includes its scale."""

    down: Tensor
    up: Tensor


class Dequantized(NamedTuple):
    matrix: Tensor
    factors: Factors
    is_merged: bool
    """Whether the matrix includes the adapter."""

    def forward(self, x: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        y = torch.mm(x, self.matrix.t(), out=out) if bias is None else torch.addmm(bias, x, self.matrix.t(), out=out)
        return y if self.is_merged else y.addmm_(x @ self.factors.down.t(), self.factors.up.t())

    def backward(self, dy: Tensor, out: Tensor | None = None, adds: bool = False) -> Tensor:
        """The input's gradient. With `adds`, it is added to what `out` holds."""
        dx = out.addmm_(dy, self.matrix) if adds and out is not None else torch.mm(dy, self.matrix, out=out)
        return dx if self.is_merged else dx.addmm_(dy @ self.factors.up, self.factors.down)


def factors_of(down: Tensor, up: Tensor, scale: float, dtype: torch.dtype) -> Factors:
    return Factors(down.detach().to(dtype).contiguous(), (up.detach() * scale).to(dtype).contiguous())


def with_factors(weight: Weight4bit, factors: Factors) -> Dequantized:
    matrix, dtype = as_argument(weight), factors.down.dtype
    if (tile := _merging_tile(matrix, factors.down, dtype)) is None:
        return Dequantized(dequantize(weight, dtype), factors, False)
    return Dequantized(_merged(matrix, tile, *factors, 1.0, None, dtype), factors, True)


def with_adapter(weight: Weight4bit, down: Tensor, up: Tensor, scale: float, dtype: torch.dtype) -> Dequantized:
    """`with_factors` of `factors_of`, in one launch if they are merged."""
    matrix, down, up = as_argument(weight), down.contiguous(), up.contiguous()
    if (tile := _merging_tile(matrix, down, dtype)) is None:
        return with_factors(weight, factors_of(down, up, scale, dtype))
    copies = Factors(torch.empty_like(down, dtype=dtype), torch.empty_like(up, dtype=dtype))
    return Dequantized(_merged(matrix, tile, down, up, scale, copies, dtype), copies, True)


def adapter_gradients(dy: Tensor, x: Tensor, factors: Factors, scale: float) -> tuple[Tensor, Tensor]:
    """The gradients of `down`, and of `up` before its scale."""
    down, up = factors
    dlow = torch.mm(dy, up)
    low = torch.mm(x, down.t()) if scale == 1 else torch.addmm(dlow, x, down.t(), beta=0, alpha=scale)
    return _wide_product(dlow.t(), x), _wide_product(dy.t(), low)


def _wide_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`. Adapters are mostly float32, so a result in float32 saves a launch where the device offers one."""
    if a.itemsize == 2 and _has_wide_products(a.device):
        return torch.mm(a, b, out_dtype=torch.float32)
    return torch.mm(a, b)


@functools.cache
def _has_wide_products(device: torch.device) -> bool:
    """`out_dtype` came to xpu later than to CUDA, and the CPU has none."""
    one = torch.ones((1, 1), dtype=torch.bfloat16, device=device)
    try:
        torch.mm(one, one, out_dtype=torch.float32)
    except (RuntimeError, TypeError):
        return False
    return True


def _merging_tile(matrix: Matrix, down: Tensor, dtype: torch.dtype) -> Tile | None:
    """None if the adapter is to stay apart. `tl.dot` is fast only for 16-bit factors on a matrix engine."""
    rank, depth = down.shape
    if dtype not in _DROPPED_BITS or rank > _MOST_MERGED_RANK or not is_aligned(matrix, depth):
        return None
    device = device_of(down)
    if device.target is None:
        return _CUDA_TILE if device.is_cuda else _CPU_TILE
    return _INTEL_TILE if device.target.register_bytes == 64 and "dpas" in device.target.features else None


def _merged(
    matrix: Matrix, tile: Tile, down: Tensor, up: Tensor, scale: float, copies: Factors | None, dtype: torch.dtype
) -> Tensor:
    rank, depth = down.shape
    result = torch.empty((matrix.height, depth), dtype=dtype, device=down.device)
    device_of(result).launch(
        merge_4bit,
        ceil_div(matrix.height, tile.rows) * ceil_div(depth, tile.columns),
        tile,
        (matrix, down, up, result, *(copies or (None, None))),
        (float(scale),),
        (depth, rank, _DROPPED_BITS[dtype], tile.rows, tile.columns, tile.lanes),
    )
    return result
