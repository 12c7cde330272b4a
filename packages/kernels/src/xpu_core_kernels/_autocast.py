"""What autocast does to the formulas that the ops stand for."""

import torch
from torch import Tensor


def is_on(x: Tensor) -> bool:
    """Whether autocast is on for the device of `x`."""
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def widens(x: Tensor) -> bool:
    """Whether norms, powers and softmax of `x` give float32. Autocast makes them do so on GPUs, not on the CPU."""
    if x.is_cuda:
        return torch.is_autocast_enabled("cuda")
    return x.is_xpu and torch.is_autocast_enabled("xpu")
