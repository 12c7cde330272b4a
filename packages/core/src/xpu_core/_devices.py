"""Choosing the device and the targets, and asking PyTorch about queues."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from xpu_core._chips import KNOWN_TARGETS, describe_target
from xpu_core._config.model import Config
from xpu_core._errors import ConfigError, MissingComponentError
from xpu_core._files import nearest
from xpu_core._plugins import Plugins
from xpu_core._targets import Target
from xpu_core._types import Device, Unavailable
from xpu_core._workers.pool import Workers

NO_DRIVER = Unavailable(
    "Drivers", "no driver plugin offers this", 'To install them all: pip install "xpu-core[driver]"'
)


def choose_devices(offers: Sequence[Device | Unavailable], config: Config) -> list[Device]:
    """All devices of the first driver that has the kind asked for. GPUs come before the CPU."""
    kinds = ("gpu", "cpu") if config.device == "auto" else (config.device,)
    devices = [offer for kind in kinds for offer in offers if isinstance(offer, Device) and kind == kind_of(offer)]
    if not devices:
        reasons: list[Unavailable] = [offer for offer in offers if isinstance(offer, Unavailable)]
        if config.device != "cuda" and not any(isinstance(offer, Device) for offer in offers):
            reasons.append(NO_DRIVER)
        raise MissingComponentError("\n  ".join([f"No {' or '.join(kinds)} device can be used.", *map(str, reasons)]))
    devices = [device for device in devices if device.driver == devices[0].driver]
    if config.launcher == "triton" and devices[0].torch_type == "xpu":
        return [dataclasses.replace(device, driver="triton") for device in devices]  # the driver plugin still builds
    return devices


def kind_of(device: Device) -> str:
    """The value of the `device` setting that selects it."""
    return "cuda" if device.torch_type == "cuda" else device.kind


def find_target(name: str, plugins: Plugins, config: Config, workers: Workers) -> Target:
    """The named GPU with a compiler for it."""
    found = plugins.target(describe_target(name), config, workers)
    if isinstance(found, Target):
        return found
    reasons = "".join(f"\n  {reason}" for reason in found or [NO_DRIVER])
    if name not in KNOWN_TARGETS:
        raise ConfigError(f"Unknown target {name}. {nearest(name, KNOWN_TARGETS)}{reasons}")
    raise MissingComponentError(f"Nothing here can build for the target {name}.{reasons}")


def torch_module(device: Device) -> Any:
    """`torch.xpu`, `torch.cuda` or `torch.cpu`."""
    import torch

    return getattr(torch, device.torch_type)


def index_getter(devices: Sequence[Device]) -> Callable[[], int]:
    """A function that gives the index of the device that PyTorch has made current."""
    if len(devices) == 1:
        return functools.partial(int, devices[0].index)
    return torch_module(devices[0]).current_device  # type: ignore[no-any-return]


def stream_getter(device: Device) -> Callable[[int], int]:
    """A function from a device index to the handle of its current queue."""
    if device.torch_type == "cpu":
        return lambda index: 0
    import torch

    if raw := getattr(torch._C, f"_{device.torch_type}_getCurrentRawStream", None):
        return raw  # type: ignore[no-any-return]
    return lambda index: torch.xpu.current_stream(index).sycl_queue
