"""Saved tensors that an op's backward pass can do without, because it can compute them again.

The op marks them before it saves them. Hooks for saved tensors that are short of memory may then give back an empty
tensor in their place.
"""

import enum

from torch import Tensor

_COST = "_xpu_core_cost"


class Cost(enum.IntEnum):
    """What it takes to compute a spare tensor again, from the cheapest on."""

    NORM = 1
    PRODUCT = 2


def spare(tensor: Tensor | None, cost: Cost) -> Tensor | None:
    if tensor is not None:
        vars(tensor)[_COST] = cost
    return tensor


def cost_of(tensor: Tensor) -> Cost | None:
    return vars(tensor).get(_COST)


def if_kept(saved: Tensor | None) -> Tensor | None:
    return saved if saved is not None and saved.numel() else None
