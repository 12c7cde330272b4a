"""Tells whether a head's weights are still those of a forward pass, without a copy of them.

A tensor's version counts only the changes that autograd sees. Fused optimizers, `.data` and the merging of an adapter
go around it, so each row's sum is compared too. That costs one read of the head in each step.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from xpu_core_kernels._lib.capture import is_capturing
from xpu_core_kernels._lib.errors import UnsupportedError
from xpu_core_kernels._lib.operator import define
from xpu_core_kernels._lib.sharding import has_dtensor

_REMEDY = "pass skip_logits=False to the model, or use patch(model, fuse_head=False)"
_CHANGED = (
    "patch: these logits are made when they are first read, and the weights or hidden states have changed since the "
    f"forward pass; read them before the optimizer's step, {_REMEDY}."
)


class Snapshot:
    """Records the state of the tensors that deferred logits depend on."""

    def __init__(self) -> None:
        self._weights: list[Tensor] = []
        self._versions: list[tuple[Tensor, int]] = []
        self._sums: list[Tensor] | None = None

    def add(self, *weights: Tensor | None) -> None:
        for weight in weights:
            if weight is not None:
                self._weights.append(weight)
                self.add_input(weight)

    def add_input(self, x: Tensor) -> None:
        """Watch the version counter of `x`, if it has one. Its values are not summed."""
        if not is_compiling() and not x.is_inference():
            self._versions.append((x, x._version))

    def take(self) -> None:
        self._sums = [_row_sums(_local(weight)) for weight in self._weights]

    def checked(self, x: Tensor) -> Tensor:
        """Return `x`, or raise if a watched tensor has changed.

        Under `torch.compile` the result is made to depend on the comparison, so that the compiler cannot drop it.
        """
        if self._sums is None:
            raise UnsupportedError(f"patch: this forward pass kept no logits; {_REMEDY}.")
        if not is_compiling() and any(tensor._version != version for tensor, version in self._versions):
            raise UnsupportedError(_CHANGED)
        for weight, sums in zip(self._weights, self._sums, strict=True):
            zero = _require_sums(_local(weight), sums)
            x = x + zero if is_compiling() else x
        return x


def _local(weight: Any) -> Tensor:
    local: Tensor = weight.detach().to_local() if has_dtensor(weight) else weight.detach()
    return local


def _sum_rows(weight: Tensor) -> Tensor:
    return weight.sum(-1, dtype=weight.dtype) if weight.ndim > 1 else weight.clone()


def _compare(weight: Tensor, sums: Tensor) -> Tensor:
    if weight.numel() and not weight.untyped_storage().nbytes():
        raise UnsupportedError(f"patch: these logits need the head's weight, which FSDP has freed again; {_REMEDY}.")
    now = _sum_rows(weight)
    if (now.shape, now.dtype, now.device) != (sums.shape, sums.dtype, sums.device):
        raise UnsupportedError(_CHANGED)
    if not is_capturing(now) and not torch.allclose(now, sums, rtol=0, atol=0, equal_nan=True):
        raise UnsupportedError(_CHANGED)
    return sums.new_zeros(())


# They are operators so that a compiled graph adds in the same order as the eager code that compares.
_row_sums = define("row_sums", _sum_rows, _sum_rows)
_require_sums = define("require_row_sums", _compare, lambda weight, sums: sums.new_zeros(()))
