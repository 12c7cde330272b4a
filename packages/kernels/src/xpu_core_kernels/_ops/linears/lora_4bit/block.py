"""The products of a gated feed-forward block, outside of autograd. It never keeps its gated product."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xpu_core_kernels._lib.layout import ceil_div
from xpu_core_kernels._lib.operator import saved_tensor_hooks
from xpu_core_kernels._ops.activations.glu import launch as glu
from xpu_core_kernels._ops.linears.lora_4bit.products import Group, Linear
from xpu_core_kernels._ops.linears.spares import Cost, if_kept, spare

CHUNK_TOKENS = 4096
"""The backward pass takes at most so many at a time. That many still hide the cost of dequantizing."""

Projections = Sequence[Tensor | None]
"""The outputs of gate and up, or of one layer whose halves are both, and None. Both are None if they were not kept."""


def keeps_little(x: Tensor, has_backward: bool) -> bool:
    """Whether the matrix is that of a long batch, of which no spare tensor is to be saved.

    Hooks for saved tensors are a checkpoint's, which would compute them again all at once. Ops do so as they need them.
    """
    return x.shape[0] > 2 * CHUNK_TOKENS and (not has_backward or bool(saved_tensor_hooks()))


class Block(NamedTuple):
    """`last(unit(*first(x)))`. Its methods take factors as those groups do, and matrices."""

    first: Group
    last: Group
    unit: glu.Unit

    @classmethod
    def of(cls, layers: Sequence[Linear], activation: str, like: Tensor, start: int = 0) -> "Block":
        first = Group(layers[:-1], like, start)
        return cls(first, Group(layers[-1:], like, first.end), glu.Unit(activation))

    @staticmethod
    def fits(layers: Sequence[Linear]) -> bool:
        """Whether gate, up and down, or only two if the first one's halves are both factors, make a block."""
        (height, depth), *others, (_, width) = (layer.weight.shape for layer in layers)
        return others == [(height, depth)] * len(others) and width * (1 if others else 2) == height

    @property
    def parameters(self) -> list[Tensor]:
        return self.first.parameters + self.last.parameters

    def begin(self, factors: Tensor, x: Tensor, has_backward: bool) -> Projections:
        """What to save, and to give to `finish` after that."""
        if keeps_little(x, has_backward):
            return None, None
        return [spare(each, Cost.PRODUCT) for each in self._projections(factors, x)]

    def finish(self, factors: Tensor, x: Tensor, projections: Projections, out: Tensor) -> None:
        if projections[0] is not None:
            self.last.forward(factors, glu.forward(projections[0], projections[1], x.dtype, self.unit), out)
        else:
            for x_chunk, out_chunk in _chunks(x, out):
                self.finish(factors, x_chunk, self._projections(factors, x_chunk), out_chunk)

    def backward(
        self, factors: Tensor, dy: Tensor, x: Tensor, projections: Projections, wants_dx: bool
    ) -> tuple[Tensor | None, list[Tensor]]:
        """The gradients of `x` and of `parameters`."""
        a, b = map(if_kept, projections)
        if x.shape[0] <= CHUNK_TOKENS:
            return self._gradients(factors, wants_dx, dy, x, a, b, None)
        dx = x.new_empty(x.shape) if wants_dx else None
        totals = [torch.zeros_like(each, dtype=torch.float32) for each in self.parameters]
        for chunk in _chunks(dy, x, a, b, dx):
            for total, part in zip(totals, self._gradients(factors, wants_dx, *chunk)[1], strict=True):
                total.add_(part)
        return dx, totals

    def _projections(self, factors: Tensor, x: Tensor) -> tuple[Tensor, Tensor | None]:
        a, *b = self.first.forward(factors, x)
        return a, b[0] if b else None

    def _gradients(
        self,
        factors: Tensor,
        wants_dx: bool,
        dy: Tensor,
        x: Tensor,
        a: Tensor | None,
        b: Tensor | None,
        out: Tensor | None,
    ) -> tuple[Tensor | None, list[Tensor]]:
        if a is None:
            a, b = self._projections(factors, x)
        dlow = self.last.low_gradient(factors, [dy])
        product = glu.empty_product(a, b, a.dtype)
        dprojections = glu.gradients(self.last.input_gradient(factors, [dy], dlow), a, b, product, self.unit)
        last = self.last.adapter_gradients(factors, [dy], dlow, product)
        del product, a, b
        dx, first = self.first.backward(factors, dprojections[: len(self.first.heights)], x, wants_dx, out)
        return dx, first + last


def _chunks(*matrices: Tensor | None) -> Iterator[list[Any]]:
    """The same rows of each matrix, in chunks of about equal size. The first matrix is not None."""
    height = len(matrices[0])  # type: ignore[arg-type]
    step = 128 * ceil_div(height, 128 * ceil_div(height, CHUNK_TOKENS))
    for start in range(0, height, step):
        yield [None if each is None else each[start : start + step] for each in matrices]
