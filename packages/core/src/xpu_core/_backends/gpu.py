"""What PyTorch tells alike of any GPU."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from xpu_core._model.types import Device


def torch_module(device: Device) -> Any:
    """`torch.xpu` or `torch.cuda`."""
    import torch

    return getattr(torch, device.torch_type)


def index_getter(devices: Sequence[Device]) -> Callable[[], int]:
    """A function that gives the index of the device that PyTorch has made current."""
    if len(devices) == 1:
        return functools.partial(int, devices[0].index)
    return torch_module(devices[0]).current_device  # type: ignore[no-any-return]
