"""The cache of keys and values: two tensors of shape (batch, heads, capacity, head size).

The token at position p has the slot `p % capacity`, so a layer with a sliding window can use its cache as a ring.
Positions come in a tensor on the device, so that a recorded step can be replayed for the next token.
"""

from torch import Tensor

from xpu_core_kernels._lib.checks import INTEGERS, check_float, check_tensor
from xpu_core_kernels._lib.errors import InputError, InputTypeError


def check_cache(op: str, keys: Tensor, values: Tensor, position: Tensor, first: Tensor) -> None:
    """Require a cache and its positions on the device of `first`."""
    check_float(op, "keys", keys, first)
    check_float(op, "values", values, first)
    check_tensor(op, "position", position, first)
    if keys.dim() != 4 or values.dim() != 4 or keys.shape[:3] != values.shape[:3] or 0 in keys.shape[1:]:
        raise InputError(
            f"{op}: keys and values have shapes {tuple(keys.shape)} and {tuple(values.shape)}; "
            "pass both as (batch, heads, capacity, head size), with at least one head, slot and element."
        )
    if position.dtype not in INTEGERS:
        raise InputTypeError(f"{op}: position is {position.dtype}; pass integers.")
    if position.numel() != 1 and position.numel() != keys.shape[0]:
        raise InputError(f"{op}: position has shape {tuple(position.shape)}; pass 1 or {keys.shape[0]} elements.")


def position_argument(position: Tensor) -> tuple[Tensor, int]:
    """The positions for a kernel, and their stride."""
    return position.contiguous(), int(position.numel() > 1)
