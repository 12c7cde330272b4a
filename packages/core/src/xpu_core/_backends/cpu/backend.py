"""The backend for the CPU device. It runs the variant that was chosen for the first named target, if there is one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from xpu_core._backends.protocol import OnMiss, Services
from xpu_core._backends.spirv import SpirvArtifact, SpirvBackend
from xpu_core._model.errors import BuildError, ConfigError
from xpu_core._model.targets import Target
from xpu_core._model.types import Device, Launcher
from xpu_core._model.variants import Variant
from xpu_core._triton import autotune, patches
from xpu_core._triton.bypass import Bypass
from xpu_core._triton.driver import Driver, HostDriver
from xpu_core._triton.lowering import Asserts, lower
from xpu_core._triton.source import Source


class CpuBackend(SpirvBackend):
    bypass: Bypass | None = None
    cache_flush_bytes = 0

    def __init__(self, services: Services, devices: Sequence[Device], named: Sequence[Target]) -> None:
        if services.config.check and services.config.build_only:
            raise ConfigError("With build_only no kernel runs, so nothing would be checked. Drop it, or drop check")
        if services.config.emulate_xpu and not named:
            raise ConfigError("emulate_xpu needs a GPU to show to the program. Name a target, such as bmg")
        if services.config.profile and not named:
            raise ConfigError("A profile reads a GPU's machine code. Name a target, such as bmg")
        super().__init__(services, devices, named)

    def targets(self, device: Device) -> list[Target]:
        return self._named or [device.target]

    @contextlib.contextmanager
    def attach(self, compile_: patches.Compile) -> Iterator[None]:
        config = self._services.config
        with contextlib.ExitStack() as undo:
            if config.emulate_xpu:
                from xpu_core._backends.cpu.emulation import emulating

                undo.enter_context(emulating(self._named[0]))
            undo.enter_context(super().attach(compile_))
            undo.enter_context(patches.with_host_events())
            undo.enter_context(autotune.without_timing(config.autotune))
            if "uninit" in config.check:
                from xpu_core._backends.cpu.checks.uninit import junk_in_new_tensors

                undo.enter_context(junk_in_new_tensors())
            yield

    def _new_driver(self) -> Driver:
        torch_device = "xpu:0" if self._services.config.emulate_xpu else "cpu"
        return HostDriver(self.current_index, lambda: self.targets(self._device())[0], torch_device)

    def _for_device(self, source: Source, chosen: SpirvArtifact, device: Device, on_miss: OnMiss) -> SpirvArtifact:
        """The CPU takes the target's SPIR-V, unless that has instructions that it lacks."""
        mode, lowered = device.target.grf_modes[0], chosen.lowered
        variant = Variant(mode, chosen.build.num_warps, chosen.build.sub_group_size)
        is_portable = not (lowered.gpu_only or lowered.has_asserts or chosen.asserts_dropped)
        if self._services.config.check:
            if source.editor and not (source.src.ext == "ttir" and source.is_file):
                raise ConfigError(
                    f"Kernel {source.kernel.name} cannot be checked while {source.editor} decides its code"
                )
            target = chosen.target if is_portable else device.target
            variant = variant._replace(mode=chosen.build.mode) if is_portable else variant
            asserts, services = self._asserts(source, device.target, variant), self._services
            lowered = lower(source, target, variant, asserts, services.cache, services.workers, checked=True)
        elif chosen.target == device.target:
            return chosen
        elif not is_portable:
            return self.build(source, device.target, variant, on_miss)
        return self._finish(source, lowered, device.target, mode, on_miss, False)

    def _launcher(self, source: Source, running: SpirvArtifact, device: Device) -> Launcher:
        launcher = super()._launcher(source, running, device)
        if self._services.config.check:
            from xpu_core._backends.cpu.checks.launcher import CheckedLauncher

            launcher = CheckedLauncher(launcher, source, running.lowered, self._services)
        if self._services.config.emulate_xpu:
            from xpu_core._backends.cpu.emulation.tensors import PlainLauncher

            launcher = PlainLauncher(launcher)
        return launcher

    def _runs_builds_for(self, target: Target) -> bool:
        return False

    def _what_asserts_become(self, source: Source, target: Target) -> Asserts:
        if target.is_gpu:
            return super()._what_asserts_become(source, target)
        if source.src.ext == "ttgir" and source.language == "TRITON":
            raise BuildError(f"The asserts in {source.kernel.location} cannot run on the CPU. Give its .ttir file")
        return "uniform"
