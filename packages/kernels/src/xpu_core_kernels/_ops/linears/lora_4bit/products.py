"""The products of frozen linear layers with their adapters, outside of autograd.

A 4-bit weight is dequantized for each product anyway, so the same launch adds the adapter to it. The layer then costs
one plain product each way, and the adapter makes no pass over its output.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors
from torch.nn import functional

from xpu_core_kernels._lib.device import device_of
from xpu_core_kernels._lib.layout import ceil_div
from xpu_core_kernels._lib.tiles import Tile
from xpu_core_kernels._ops.linears.linear_4bit import dequantize
from xpu_core_kernels._ops.linears.lora import Adapter, as_one
from xpu_core_kernels._ops.linears.lora_4bit.kernels import merge_4bit
from xpu_core_kernels._ops.linears.weights import Matrix, Weight4bit, as_argument, is_aligned

_MOST_MERGED_RANK = 128
"""Each tile of the weight reads its part of both factors, which at higher ranks costs more than merging saves."""
_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
"""Those of a float32 that the dtype lacks."""
_CUDA_TILE = Tile(32, 128, warps=4, whole_rows=False)
_INTEL_TILE = Tile(32, 128, warps=16, whole_rows=False, lanes=16)
_CPU_TILE = Tile(16, 64, warps=1, whole_rows=False)

Factors = Sequence[Tensor]
"""A group's `parameters` as vectors of the products' dtype, which lie end to end."""


class Linear(NamedTuple):
    weight: Tensor | Weight4bit
    bias: Tensor | None
    adapters: Sequence[Adapter]
    dtype: torch.dtype
    """Of its products."""


class _Member(NamedTuple):
    weight: Tensor | Weight4bit
    bias: Tensor | None
    height: int
    rank: int
    """0 if it has no adapter."""
    place: int
    """Its place among the members that have one."""
    merged: Matrix | None
    """The weight as the argument of the merging kernel, or None if the adapter stays apart."""


class Group:
    """Layers that read the same input, and whose adapters have no dropout.

    In `parameters` the `down` matrices come first, so that their copies form one matrix.
    """

    __slots__ = ("_depth", "_members", "_ranks", "_scale", "_tile", "dtype", "heights", "parameters", "sizes")

    def __init__(self, layers: Sequence[Linear], like: Tensor) -> None:
        """`like` is any tensor on their device."""
        self.dtype, self._depth = layers[0].dtype, layers[0].weight.shape[1]
        self._tile = _merging_tile(like, self.dtype)
        adapters = [as_one(layer.adapters) for layer in layers if layer.adapters]
        if len({adapter.scale for adapter in adapters}) > 1:
            adapters = [Adapter(down, up * scale, 1.0, 0.0) for down, up, scale, _ in adapters]
        self._scale = float(adapters[0].scale) if adapters else 1.0
        self._members: list[_Member] = []
        self._ranks: list[int] = []
        downs, ups = [], []
        for weight, bias, has_adapters, _ in layers:
            height, rank, place, merged = weight.shape[0], 0, len(downs), None
            if has_adapters:
                rank = adapters[place].down.shape[0]
                self._ranks.append(rank)
                downs.append(rank * self._depth)
                ups.append(rank * height)
                if self._tile and rank <= _MOST_MERGED_RANK and isinstance(weight, Weight4bit):
                    merged = matrix if is_aligned(matrix := as_argument(weight), self._depth) else None
            self._members.append(_Member(weight, bias, height, rank, place, merged))
        self.heights = [member.height for member in self._members]
        self.parameters = [adapter.down for adapter in adapters] + [adapter.up for adapter in adapters]
        self.sizes = downs + ups

    def forward(self, factors: Factors, x: Tensor, out: Tensor | None = None) -> list[Tensor]:
        """Each layer's output for the matrix `x`. `out` is for a group of one."""
        lows, results = None, []
        for member in self._members:
            matrix, bias = self._matrix(member, factors), None if member.bias is None else member.bias.to(self.dtype)
            if member.rank and member.merged is None:
                # The base's product is added to the adapter's, and so rounds their sum only once.
                lows = lows or self._lows(factors, x)
                y = _linear(lows[member.place], self._up(member, factors), bias, out).addmm_(x, matrix.t())
            else:
                y = _linear(x, matrix, bias, out)
            results.append(y)
            del matrix  # Only one exists at a time.
        return results

    def backward(
        self, factors: Factors, dys: Sequence[Tensor], x: Tensor, wants_dx: bool, out: Tensor | None = None
    ) -> tuple[Tensor | None, list[Tensor]]:
        """The gradients of `x` and of `parameters`, by the next three methods."""
        dlows = self.low_gradients(factors, dys)
        dx = self.input_gradient(factors, dys, dlows, out) if wants_dx else None
        return dx, self.adapter_gradients(factors, dys, dlows, x)

    def low_gradients(self, factors: Factors, dys: Sequence[Tensor]) -> list[Tensor]:
        """The gradient of each adapter's `x @ down.T`."""
        pairs = zip(self._members, dys, strict=True)
        return [self._scaled(dy, self._up(member, factors)) for member, dy in pairs if member.rank]

    def input_gradient(
        self, factors: Factors, dys: Sequence[Tensor], dlows: list[Tensor], out: Tensor | None = None
    ) -> Tensor:
        dx = None
        for member, dy in zip(self._members, dys, strict=True):
            if member.rank and member.merged is None:
                dx = _accumulate(dx, dlows[member.place], factors[member.place].view(member.rank, self._depth), out)
            dx = _accumulate(dx, dy, self._matrix(member, factors), out)
        assert dx is not None
        return dx

    def adapter_gradients(
        self, factors: Factors, dys: Sequence[Tensor], dlows: list[Tensor], x: Tensor
    ) -> list[Tensor]:
        if not dlows:
            return []
        lows, pairs = self._lows(factors, x), zip(self._members, dys, strict=True)
        dups = [_wide_product(dy.t(), lows[member.place]) for member, dy in pairs if member.rank]
        dlow = torch.cat(dlows, 1) if dlows[1:] else dlows[0]
        return [*self._split(_wide_product(dlow.t(), x), 0), *dups]

    def _lows(self, factors: Factors, x: Tensor) -> Sequence[Tensor]:
        """Each adapter's `scale * x @ down.T`, from one product."""
        return self._split(self._scaled(x, factors[0].as_strided((self._depth, sum(self._ranks)), (1, self._depth))), 1)

    def _up(self, member: _Member, factors: Factors) -> Tensor:
        return factors[len(self._ranks) + member.place].view(member.height, member.rank)

    def _split(self, joined: Tensor, dim: int) -> Sequence[Tensor]:
        return joined.split_with_sizes(self._ranks, dim) if self._ranks[1:] else (joined,)

    def _scaled(self, a: Tensor, b: Tensor) -> Tensor:
        if self._scale == 1:
            return torch.mm(a, b)
        return a.new_empty((a.shape[0], b.shape[1])).addmm_(a, b, beta=0, alpha=self._scale)

    def _matrix(self, member: _Member, factors: Factors) -> Tensor:
        weight, _, height, rank, place, merged = member
        if merged is None:
            return weight if isinstance(weight, Tensor) else dequantize(weight, self.dtype)
        tile, depth, down = self._tile, self._depth, factors[place]
        assert tile
        result = down.new_empty((height, depth))
        device_of(result).launch(
            merge_4bit,
            ceil_div(height, tile.rows) * ceil_div(depth, tile.columns),
            tile,
            (merged, down, factors[len(self._ranks) + place], result),
            (self._scale,),
            (depth, rank, _DROPPED_BITS[self.dtype], tile.rows, tile.columns, tile.lanes),
        )
        return result


def copy_parameters(groups: Sequence[Group]) -> Tensor | None:
    """The groups' `parameters` end to end, in the products' dtype. Call this without gradients."""
    parameters = [each for group in groups for each in group.parameters]
    return _flatten_dense_tensors(parameters).to(groups[0].dtype) if parameters else None  # type: ignore[no-untyped-call]


def factors_in(copy: Tensor | None, groups: Sequence[Group]) -> list[Factors]:
    """Each group's part of what `copy_parameters` gave."""
    vectors = iter(() if copy is None else copy.split_with_sizes([size for group in groups for size in group.sizes]))
    return [list(itertools.islice(vectors, len(group.sizes))) for group in groups]


def _linear(x: Tensor, matrix: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    if out is None:
        return functional.linear(x, matrix, bias)
    return torch.mm(x, matrix.t(), out=out) if bias is None else torch.addmm(bias, x, matrix.t(), out=out)


def _accumulate(total: Tensor | None, a: Tensor, b: Tensor, out: Tensor | None) -> Tensor:
    return torch.mm(a, b, out=out) if total is None else total.addmm_(a, b)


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


def _merging_tile(like: Tensor, dtype: torch.dtype) -> Tile | None:
    """None if adapters are to stay apart. `tl.dot` is fast only for 16-bit factors on a matrix engine."""
    if dtype not in _DROPPED_BITS:
        return None
    device = device_of(like)
    if device.target is None:
        return _CUDA_TILE if device.is_cuda else _CPU_TILE
    return _INTEL_TILE if device.target.register_bytes == 64 and "dpas" in device.target.features else None
