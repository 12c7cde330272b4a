"""The backend for the CPU device. It runs the variant that was chosen for the first named target, if there is one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from xpu_core._backends.protocol import OnMiss
from xpu_core._backends.spirv import SpirvArtifact, SpirvBackend
from xpu_core._model.errors import BuildError
from xpu_core._model.targets import Target
from xpu_core._model.types import Device
from xpu_core._model.variants import Variant
from xpu_core._triton import patches
from xpu_core._triton.bypass import Bypass
from xpu_core._triton.driver import Driver, HostDriver
from xpu_core._triton.lowering import Asserts
from xpu_core._triton.source import Source


class CpuBackend(SpirvBackend):
    bypass: Bypass | None = None
    cache_flush_bytes = 0

    def targets(self, device: Device) -> list[Target]:
        return self._named or [device.target]

    @contextlib.contextmanager
    def attach(self, compile_: patches.Compile) -> Iterator[None]:
        with super().attach(compile_), patches.with_host_events():
            yield

    def _new_driver(self) -> Driver:
        return HostDriver(self.current_index, lambda: self.targets(self._device())[0])

    def _for_device(self, source: Source, chosen: SpirvArtifact, device: Device, on_miss: OnMiss) -> SpirvArtifact:
        """The CPU takes the target's SPIR-V, unless that has instructions that it lacks."""
        if chosen.target == device.target:
            return chosen
        mode = device.target.grf_modes[0]
        if chosen.lowered.gpu_only or chosen.lowered.has_asserts or chosen.asserts_dropped:
            variant = Variant(mode, chosen.build.num_warps, chosen.build.sub_group_size)
            return self.build(source, device.target, variant, on_miss)
        return self._finish(source, chosen.lowered, device.target, mode, on_miss, False)

    def _runs_builds_for(self, target: Target) -> bool:
        return False

    def _what_asserts_become(self, source: Source, target: Target) -> Asserts:
        if target.is_gpu:
            return super()._what_asserts_become(source, target)
        if source.src.ext == "ttgir" and source.language == "TRITON":
            raise BuildError(f"The asserts in {source.kernel.location} cannot run on the CPU. Give its .ttir file")
        return "uniform"
