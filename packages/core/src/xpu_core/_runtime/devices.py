"""Choosing the devices, the targets and the backend."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xpu_core._backends import KINDS
from xpu_core._backends.protocol import Backend, Services
from xpu_core._formats.files import nearest
from xpu_core._model.chips import KNOWN_TARGETS, describe_target
from xpu_core._model.errors import ConfigError, MissingComponentError
from xpu_core._model.targets import Target
from xpu_core._model.types import Device, Unavailable

NO_DRIVER = Unavailable(
    "Drivers", "no driver plugin offers this", 'To install them all: pip install "xpu-core[driver]"'
)


def lacks_a_driver(services: Services) -> bool:
    """Whether one of our driver packages is missing, so that the advice in `NO_DRIVER` applies."""
    return not {"cpu", "l0"} <= services.plugins.versions.keys()


def open_backend(services: Services) -> Backend[Any]:
    config = services.config
    devices = _choose_devices(services.plugins.devices(config, services.workers), config.device, services)
    kind = KINDS[devices[0].torch_type]
    for other in KINDS.values():
        for setting in other.own_settings if other is not kind else ():
            if getattr(config, setting):
                raise ConfigError(
                    f"The setting {setting} is for the {other.setting} device, and kernels would run on "
                    f"{devices[0].description}. Drop it, or choose that device with --device {other.setting}"
                )
    present = {device.target.name: device.target for device in devices}
    names = config.target.split(",") if config.target else []
    named = [present.get(name) or find_target(name, services) for name in names]
    return kind.open(services, devices, named)


def _choose_devices(offers: Sequence[Device | Unavailable], setting: str, services: Services) -> list[Device]:
    """All devices of the first driver that has the kind asked for. GPUs come before the CPU."""
    kinds = [kind for kind in KINDS.values() if kind.setting == setting or (setting == "auto" and kind.automatic)]
    offered = [offer for offer in offers if isinstance(offer, Device)]
    devices = [device for kind in kinds for device in offered if device.torch_type == kind.torch_type]
    if not devices:
        reasons: list[Unavailable] = [offer for offer in offers if isinstance(offer, Unavailable)]
        if kinds[0].automatic and not offered and lacks_a_driver(services):
            reasons.append(NO_DRIVER)
        heading = f"No {' or '.join(kind.setting for kind in kinds)} device can be used."
        raise MissingComponentError("\n  ".join([heading, *map(str, reasons)]))
    return [device for device in devices if device.driver == devices[0].driver]


def find_target(name: str, services: Services) -> Target:
    """The named GPU with a compiler for it."""
    found = services.plugins.target(describe_target(name), services.config, services.workers)
    if isinstance(found, Target):
        return found
    reasons = "".join(f"\n  {reason}" for reason in found or [NO_DRIVER])
    if name not in KNOWN_TARGETS:
        raise ConfigError(f"Unknown target {name}. {nearest(name, KNOWN_TARGETS)}{reasons}")
    raise MissingComponentError(f"Nothing here can build for the target {name}.{reasons}")
