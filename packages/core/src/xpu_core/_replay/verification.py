"""Compares a recording with the plain step, and puts back what those runs have changed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from xpu_core._replay.operators import tensors_in

#: A replay may be this many times as far from a plain run as a second plain run is. Atomics add in any order.
_SPREADS = 4


class Checkpoint:
    """The values of a step's state, and of the random generators. The end of a `with` block puts them back."""

    def __init__(self, state: Sequence[Tensor]) -> None:
        self.state, self._values = state, _copies(state)
        owners: list[Any] = [torch, *(gpu for gpu in (torch.cuda, torch.xpu) if gpu.is_initialized())]
        self._generators = [(owner, owner.get_rng_state()) for owner in owners]

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        with torch.inference_mode():  # which may write to tensors of either kind
            for tensor, value in zip(self.state, self._values, strict=True):
                tensor.copy_(value)
        for owner, generator_state in self._generators:
            owner.set_rng_state(generator_state)

    def outcome_of(self, step: Callable[[], Any]) -> list[Tensor]:
        """Copies of the step's outputs and of the state after it. The step is then undone."""
        with self:
            return _copies([*tensors_in(step()), *self.state])


def agree(replayed: Sequence[Tensor], plain: Sequence[Tensor], plain_again: Callable[[], Sequence[Tensor]]) -> bool:
    """Whether the replay's outcome is the plain step's, apart from what that varies by itself."""
    if [(each.shape, each.dtype) for each in replayed] != [(each.shape, each.dtype) for each in plain]:
        return False
    differences = list(map(_distance, replayed, plain))
    if not any(differences):
        return True
    spreads = map(_distance, plain_again(), plain)
    for tensor, difference, spread in zip(plain, differences, spreads, strict=True):
        size = _distance(tensor.nan_to_num(0, 0, 0), torch.zeros_like(tensor)) if tensor.is_floating_point() else 0
        unit = size and size * torch.finfo(tensor.dtype).eps
        # More than rounding between two plain runs means that the step depends on something that a replay would freeze.
        if difference > min(_SPREADS * spread, _SPREADS**3 * unit) + unit:
            return False
    return True


def _distance(left: Tensor, right: Tensor) -> float:
    differs = (left != right) & ((left == left) | (right == right))  # two NaNs count as equal
    if not differs.any():
        return 0
    if not left.is_floating_point():
        return torch.inf
    return float((left[differs].float() - right[differs].float()).abs().nan_to_num(torch.inf, torch.inf).max())


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.detach().clone() for tensor in tensors]
