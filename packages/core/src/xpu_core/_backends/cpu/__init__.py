"""The CPU device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xpu_core._backends.protocol import Backend, DeviceKind, Services
from xpu_core._model.targets import Target
from xpu_core._model.types import Device
from xpu_core._triton.compatibility import importing_intel_triton
from xpu_core._triton.installation import intel_triton_problem


def _open(services: Services, devices: Sequence[Device], named: Sequence[Target]) -> Backend[Any]:
    with importing_intel_triton():
        from xpu_core._backends.cpu.backend import CpuBackend

    return CpuBackend(services, devices, named)


KIND = DeviceKind(
    setting="cpu",
    torch_type="cpu",
    automatic=True,
    triton_problem=intel_triton_problem,
    open=_open,
    own_settings=("check", "emulate_xpu"),
)
