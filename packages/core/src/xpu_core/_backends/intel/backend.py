"""The backend for Intel GPUs. The device is its own target."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from xpu_core._backends.intel import plugin
from xpu_core._backends.protocol import OnMiss, Services
from xpu_core._backends.spirv import SpirvArtifact, SpirvBackend
from xpu_core._model.targets import Target
from xpu_core._model.types import Device
from xpu_core._triton.bypass import Bypass
from xpu_core._triton.driver import GPU_CACHE_FLUSH_BYTES, Driver, IntelGpuDriver
from xpu_core._triton.source import Source


class IntelBackend(SpirvBackend):
    bypass: Bypass | None = Bypass()
    cache_flush_bytes = GPU_CACHE_FLUSH_BYTES

    def __init__(self, services: Services, devices: Sequence[Device], named: Sequence[Target]) -> None:
        if services.config.launcher == "triton":  # the driver plugin still builds
            devices = [dataclasses.replace(device, driver=plugin.DRIVER) for device in devices]
        super().__init__(services, devices, named)

    def targets(self, device: Device) -> list[Target]:
        return [device.target, *(target for target in self._named if target.name != device.target.name)]

    def _new_driver(self) -> Driver:
        return IntelGpuDriver(self.current_index, lambda: self._device().target)

    def _for_device(self, source: Source, chosen: SpirvArtifact, device: Device, on_miss: OnMiss) -> SpirvArtifact:
        return chosen
