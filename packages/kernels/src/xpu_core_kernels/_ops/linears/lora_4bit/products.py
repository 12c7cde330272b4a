"""The products of frozen linear layers with their adapters, outside of autograd.

A 4-bit weight is dequantized for each product anyway, so the same launch adds the adapter to it. The layer then costs
one plain product each way, and the adapter makes no pass over its output.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors

from xpu_core_kernels._lib.device import device_of
from xpu_core_kernels._lib.layout import ceil_div
from xpu_core_kernels._lib.tiles import Tile
from xpu_core_kernels._ops.linears.linear_4bit import dequantize
from xpu_core_kernels._ops.linears.lora import Adapter, as_one
from xpu_core_kernels._ops.linears.lora_4bit.kernels import merge_4bit
from xpu_core_kernels._ops.linears.weights import Weight4bit, as_argument, is_aligned

_MOST_MERGED_RANK = 128
"""Each tile of the weight reads its part of both factors, which at higher ranks costs more than merging saves."""
_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
"""Those of a float32 that the dtype lacks."""
_CUDA_TILE = Tile(32, 128, warps=4, whole_rows=False)
_INTEL_TILE = Tile(32, 128, warps=16, whole_rows=False, lanes=16)
_CPU_TILE = Tile(16, 64, warps=1, whole_rows=False)
_wide_product = functools.partial(torch.mm, out_dtype=torch.float32)


class Linear(NamedTuple):
    weight: Tensor | Weight4bit
    bias: Tensor | None
    adapters: Sequence[Adapter]
    dtype: torch.dtype
    """Of its products."""


class _Member(NamedTuple):
    weight: Tensor | Weight4bit
    bias: Tensor | None
    rank: int = 0
    """0 if it has no adapter."""
    place: int = 0
    """Its place among the members that have one."""
    up_start: int = 0
    merge: tuple[Any, ...] | None = None
    """What the launch that merges the adapter takes, or None if that stays apart."""


class Group:
    """Layers that read the same input, and whose adapters have no dropout.

    Its methods take `factors`, a vector in the products' dtype that `copy_parameters` has made. The group's own
    `parameters` lie in it from `start` to `end`. The `down` matrices come first, and so form one matrix.
    """

    def __init__(self, layers: Sequence[Linear], like: Tensor, start: int = 0) -> None:
        """`like` is any tensor on their device."""
        adapters = [as_one(layer.adapters) for layer in layers if layer.adapters]
        if len({adapter.scale for adapter in adapters}) > 1:
            adapters = [Adapter(down, up * scale, 1.0, 0.0) for down, up, scale, _ in adapters]
        self.parameters = [adapter.down for adapter in adapters] + [adapter.up for adapter in adapters]
        self.dtype, self.heights = layers[0].dtype, [layer.weight.shape[0] for layer in layers]
        self._depth, self._ranks = layers[0].weight.shape[1], [adapter.down.shape[0] for adapter in adapters]
        self._scale = float(adapters[0].scale) if adapters else 1.0
        *starts, self.end = itertools.accumulate(map(Tensor.numel, self.parameters), initial=start)
        self._start, self._members, places = start, [], itertools.count()
        for weight, bias, has_adapters, _ in layers:
            member = _Member(weight, bias)
            if has_adapters:
                rank = self._ranks[place := next(places)]
                own = starts[place], starts[len(adapters) + place]
                member = _Member(weight, bias, rank, place, own[1], self._merge_of(weight, rank, own, like))
            self._members.append(member)
        self._is_merged = all(member.merge for member in self._members if member.rank)
        if not self._is_merged:
            self._members = [member._replace(merge=None) for member in self._members]
        # Adapters are mostly float32, so a gradient in float32 saves a launch where the device offers one.
        is_wide = self.dtype.itemsize == 2 and _has_wide_products(like.device)
        self._wide_product: Any = _wide_product if is_wide else torch.mm

    def _merge_of(self, weight: Any, rank: int, starts: tuple[int, int], like: Tensor) -> tuple[Any, ...] | None:
        if isinstance(weight, Tensor) or rank > _MOST_MERGED_RANK or not (tile := _merging_tile(like, self.dtype)):
            return None
        if not is_aligned(matrix := as_argument(weight), depth := weight.depth):
            return None
        programs = ceil_div(weight.height, tile.rows) * ceil_div(depth, tile.columns)
        constants = depth, rank, _DROPPED_BITS[self.dtype], tile.rows, tile.columns, tile.lanes
        return programs, tile, (*matrix, *starts, self._scale), constants

    def forward(self, factors: Tensor, x: Tensor, out: Tensor | None = None) -> list[Tensor]:
        """Each layer's output for the matrix `x`. `out` is for a group of one."""
        lows, results = None, []
        for member in self._members:
            bias = None if member.bias is None else member.bias.to(self.dtype)
            if member.rank and member.merge is None:
                # The base's product is added to the adapter's, and so rounds their sum only once.
                lows = lows or self._lows(factors, x)
                y = _linear(lows[member.place], self._up(member, factors), bias, out)
                results.append(y.addmm_(x, self._matrix(member, factors).t()))
            else:
                results.append(_linear(x, self._matrix(member, factors), bias, out))
        return results

    def backward(
        self, factors: Tensor, dys: Sequence[Tensor], x: Tensor, wants_dx: bool, out: Tensor | None = None
    ) -> tuple[Tensor | None, list[Tensor]]:
        """The gradients of `x` and of `parameters`, by the next three methods."""
        dlow = self.low_gradient(factors, dys)
        dx = self.input_gradient(factors, dys, dlow, out) if wants_dx else None
        return dx, self.adapter_gradients(factors, dys, dlow, x)

    def low_gradient(self, factors: Tensor, dys: Sequence[Tensor]) -> Tensor | None:
        """That of the product of `x` with all `down` matrices."""
        if not self._ranks:
            return None
        parts = self._split(dlow := factors.new_empty((dys[0].shape[0], sum(self._ranks))), 1)
        for member, dy in zip(self._members, dys, strict=True):
            if member.rank:
                parts[member.place].addmm_(dy, self._up(member, factors), beta=0, alpha=self._scale)
        return dlow

    def input_gradient(
        self, factors: Tensor, dys: Sequence[Tensor], dlow: Tensor | None, out: Tensor | None = None
    ) -> Tensor:
        dx = None
        if dlow is not None and not self._is_merged:
            dx = torch.mm(dlow, self._downs(factors).t(), out=out)
        for member, dy in zip(self._members, dys, strict=True):
            dx = _accumulate(dx, dy, self._matrix(member, factors), out)
        assert dx is not None
        return dx

    def adapter_gradients(self, factors: Tensor, dys: Sequence[Tensor], dlow: Tensor | None, x: Tensor) -> list[Tensor]:
        if dlow is None:
            return []
        lows, pairs = self._lows(factors, x), zip(self._members, dys, strict=True)
        dups = [self._wide_product(dy.t(), lows[member.place]) for member, dy in pairs if member.rank]
        return [*self._split(self._wide_product(dlow.t(), x), 0), *dups]

    def _lows(self, factors: Tensor, x: Tensor) -> Sequence[Tensor]:
        """Each adapter's `scale * x @ down.T`, from one product."""
        low = factors.new_empty((x.shape[0], sum(self._ranks)))
        return self._split(low.addmm_(x, self._downs(factors), beta=0, alpha=self._scale), 1)

    def _downs(self, factors: Tensor) -> Tensor:
        """Transposed."""
        return factors.as_strided((self._depth, sum(self._ranks)), (1, self._depth), self._start)

    def _up(self, member: _Member, factors: Tensor) -> Tensor:
        return factors.as_strided((member.weight.shape[0], member.rank), (member.rank, 1), member.up_start)

    def _split(self, joined: Tensor, dim: int) -> Sequence[Tensor]:
        return joined.split_with_sizes(self._ranks, dim) if self._ranks[1:] else (joined,)

    def _matrix(self, member: _Member, factors: Tensor) -> Tensor:
        weight = member.weight
        if member.merge is None:
            return weight if isinstance(weight, Tensor) else dequantize(weight, self.dtype)
        (programs, tile, operands, constants), result = member.merge, factors.new_empty(weight.shape)
        device_of(result).launch(merge_4bit, programs, tile, (result, factors), operands, constants)
        return result


def copy_parameters(parameters: Sequence[Tensor], like: Tensor, dtype: torch.dtype) -> Tensor:
    """The `parameters` of groups that follow each other, end to end in a new vector. Call this without gradients."""
    return _flatten_dense_tensors(parameters).to(dtype) if parameters else like.new_empty(0, dtype=dtype)


def _linear(x: Tensor, matrix: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    return torch.mm(x, matrix.t(), out=out) if bias is None else torch.addmm(bias, x, matrix.t(), out=out)


def _accumulate(total: Tensor | None, a: Tensor, b: Tensor, out: Tensor | None) -> Tensor:
    return torch.mm(a, b, out=out) if total is None else total.addmm_(a, b)


@functools.cache
def _has_wide_products(device: torch.device) -> bool:
    """`out_dtype` came to xpu later than to CUDA, and the CPU has none."""
    one = torch.ones((1, 1), dtype=torch.bfloat16, device=device)
    try:
        _wide_product(one, one)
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
