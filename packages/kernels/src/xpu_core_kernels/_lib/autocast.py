"""What autocast does to the formulas that the ops stand for."""

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled


def is_on(x: Tensor) -> bool:
    """Whether autocast is on for the device of `x`."""
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def operand(x: Tensor) -> Tensor:
    """`x` in the dtype to which autocast would convert an operand of a matrix product."""
    return x.to(torch.get_autocast_dtype(x.device.type)) if is_on(x) else x


def operands(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """The arguments of `linear`, converted as autocast would convert them."""
    if not is_on(x):
        return x, weight, bias
    return operand(x), operand(weight), None if bias is None else operand(bias)


def widens(x: Tensor) -> bool:
    """Whether norms, powers and softmax of `x` give float32. Autocast makes them do so on GPUs, not on the CPU."""
    return _is_any_autocast_enabled() and (x.is_cuda or x.is_xpu) and is_on(x)
