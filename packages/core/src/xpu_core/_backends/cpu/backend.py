"""The backend for the CPU device. It runs the variant that was chosen for the first named target, if there is one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from xpu_core._backends.checking import with_checks
from xpu_core._backends.cpu.overlap import OverlapLauncher
from xpu_core._backends.protocol import OnMiss, Services
from xpu_core._backends.spirv import SpirvArtifact, SpirvBackend
from xpu_core._model.errors import BuildError, ConfigError
from xpu_core._model.launches import Interceptable
from xpu_core._model.targets import Target
from xpu_core._model.types import Device, Launcher
from xpu_core._model.variants import Variant
from xpu_core._triton import patches
from xpu_core._triton.bypass import Bypass
from xpu_core._triton.driver import Driver, HostDriver
from xpu_core._triton.ir.order import ANY_MAY_OVERLAP, NONE_OVERLAP, Aliasing
from xpu_core._triton.lowering import lower
from xpu_core._triton.source import Source


class CpuBackend(SpirvBackend):
    bypass: Bypass | None = None
    cache_flush_bytes = 0

    def __init__(self, services: Services, devices: Sequence[Device], named: Sequence[Target]) -> None:
        if services.config.check and services.config.build_only:
            raise ConfigError("With build_only no kernel runs, so nothing would be checked. Drop it, or drop check")
        if services.config.profile and not named:
            raise ConfigError("A profile reads a GPU's machine code. Name a target, such as bmg")
        super().__init__(services, devices, named)

    def targets(self, device: Device) -> list[Target]:
        return self._named or [device.target]

    @contextlib.contextmanager
    def attach(self, compile_: patches.Compile) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            undo.enter_context(super().attach(compile_))
            undo.enter_context(patches.with_host_events())
            yield

    def _new_driver(self) -> Driver:
        torch_device = f"{emulated}:0" if (emulated := self._device().emulates) else "cpu"
        return HostDriver(self.current_index, lambda: self.targets(self._device())[0], torch_device)

    def _aliasing(self, source: Source, target: Target, variant: Variant) -> Aliasing | None:
        own = source.aliasing_for(variant)
        return own if own or target.is_gpu or not self._keeps_in_step(variant.num_warps) else NONE_OVERLAP

    def _keeps_in_step(self, num_warps: int) -> bool:
        """Whether to add barriers, without which a CPU runs a warp's lanes one after another and not in step.

        They also order a program's warps, which would hide from `reference` that those race.
        """
        may_order_warps = "reference" not in self._services.config.check
        return not self._device().target.is_gpu and (num_warps == 1 or may_order_warps)

    def _for_device(self, source: Source, chosen: SpirvArtifact, device: Device, on_miss: OnMiss) -> SpirvArtifact:
        lowered, aliasing = chosen.lowered, chosen.lowered.aliasing
        if not aliasing and self._keeps_in_step(chosen.build.num_warps):
            aliasing = NONE_OVERLAP if any(a == b for a, b in lowered.analysis.conflicts) else None
        return self._portable(source, chosen, device, aliasing, on_miss)

    def _portable(
        self, source: Source, chosen: SpirvArtifact, device: Device, aliasing: Aliasing | None, on_miss: OnMiss
    ) -> SpirvArtifact:
        """The CPU takes the target's SPIR-V, unless that has instructions that it lacks or needs more barriers."""
        mode, lowered, services = device.target.grf_modes[0], chosen.lowered, self._services
        checked = bool({"bounds", "uninit", "races", "reference"}.intersection(services.config.check))
        if checked and source.editor and not (source.src.ext == "ttir" and source.is_file):
            raise ConfigError(f"Kernel {source.kernel.name} cannot be checked while {source.editor} decides its code")
        if lowered.has_asserts and source.src.ext == "ttgir" and source.language == "TRITON":
            raise BuildError(f"The asserts in {source.kernel.location} cannot run on the CPU. Give its .ttir file")
        is_portable = chosen.target == device.target or not (lowered.gpu_only or lowered.has_asserts)
        if checked or not is_portable or aliasing != lowered.aliasing:
            target = chosen.target if is_portable else device.target
            variant = Variant(chosen.build.mode, chosen.build.num_warps, chosen.build.sub_group_size)
            lowered = lower(source, target, variant, aliasing, services.cache, services.workers, checked=checked)
        elif chosen.target == device.target:
            return chosen
        return self._finish(source, lowered, device.target, mode, on_miss)

    def _launcher(self, source: Source, chosen: SpirvArtifact, running: SpirvArtifact, device: Device) -> Launcher:
        def load(artifact: SpirvArtifact) -> Launcher:
            launcher = SpirvBackend._launcher(self, source, chosen, artifact, device)
            return with_checks(launcher, self._services, source, artifact.lowered, chosen.target, device)

        def load_ordered() -> Launcher:
            return load(self._portable(source, chosen, device, ANY_MAY_OVERLAP, lambda: None))

        launcher = load(running)
        places = [place for place, param in enumerate(chosen.build.program.params) if param.type == "ptr"]
        pairs = [(places[a], places[b]) for a, b in chosen.lowered.analysis.conflicts if a != b]
        is_open = running.lowered.aliasing in (None, NONE_OVERLAP) and self._keeps_in_step(chosen.build.num_warps)
        if pairs and is_open:
            launcher = OverlapLauncher(launcher, load_ordered, pairs)
        return Interceptable(launcher)
