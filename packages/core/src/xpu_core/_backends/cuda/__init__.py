"""NVIDIA GPUs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xpu_core._backends.cuda import plugin
from xpu_core._backends.protocol import Backend, DeviceKind, Services
from xpu_core._model.errors import ConfigError
from xpu_core._model.targets import Target
from xpu_core._model.types import Device
from xpu_core._triton.installation import cuda_triton_problem


def _open(services: Services, devices: Sequence[Device], named: Sequence[Target]) -> Backend[Any]:
    from xpu_core._backends.cuda.backend import CudaBackend

    backend = CudaBackend(services, devices)
    if services.config.target not in (None, backend.devices[backend.current_index()].target.name):
        raise ConfigError(f"device=cuda cannot build for the target {services.config.target}. Use device=cpu")
    return backend


KIND = DeviceKind(
    setting="cuda",
    torch_type="cuda",
    automatic=False,
    triton_problem=cuda_triton_problem,
    open=_open,
    plugins={"cuda": plugin},
)
