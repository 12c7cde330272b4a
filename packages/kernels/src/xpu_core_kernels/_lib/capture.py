"""Whether a GPU's stream is being captured in a graph."""

import torch
from torch import Tensor


def is_capturing(x: Tensor) -> bool:
    """Whether work on the device of `x` is being recorded in a graph, where the host cannot read a value.

    `torch.xpu` has graphs, and this query, only since PyTorch 2.11.
    """
    return not x.is_cpu and bool(getattr(torch.get_device_module(x.device), "is_current_stream_capturing", bool)())
