"""The backend for the CPU device. It runs the variant that was chosen for the first named target, if there is one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from xpu_core._backends.checking import unchecked_kernel, with_checks
from xpu_core._backends.protocol import OnMiss, Services
from xpu_core._backends.spirv import SpirvArtifact, SpirvBackend
from xpu_core._model.errors import BuildError, ConfigError
from xpu_core._model.launches import Interceptable
from xpu_core._model.targets import Target
from xpu_core._model.types import Build, Device, Launcher
from xpu_core._triton import patches
from xpu_core._triton.bypass import Bypass
from xpu_core._triton.driver import Driver, HostDriver
from xpu_core._triton.lowering import Lowered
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

    def _for_device(self, source: Source, chosen: SpirvArtifact, device: Device, on_miss: OnMiss) -> SpirvArtifact:
        """The same SPIR-V that the target's compiler got, built for the CPU."""
        if chosen.target == device.target:
            return chosen
        return self._finish(source, chosen.lowered, device.target, device.target.grf_modes[0], on_miss)

    def _finish(self, source: Source, lowered: Lowered, target: Target, mode: str, on_miss: OnMiss) -> SpirvArtifact:
        """A kernel that the CPU cannot execute goes into the report, since an autotuner would pass over its error."""
        try:
            return super()._finish(source, lowered, target, mode, on_miss)
        except BuildError as error:
            if not target.is_gpu and not error.stopped:
                text = f"Kernel {source.kernel.name} ({source.kernel.location}) did not run: {error.cause}."
                self._services.note(text)
                if checks := self._services.config.check:
                    self._services.checked((), unchecked_kernel(checks[0], source.kernel, error.cause))
            raise

    def _launcher(self, source: Source, chosen: SpirvArtifact, running: SpirvArtifact, device: Device) -> Launcher:
        def build_for_device(lowered: Lowered) -> Build:
            return self._finish(source, lowered, device.target, running.build.mode, lambda: None).build

        launcher = super()._launcher(source, chosen, running, device)
        return Interceptable(with_checks(launcher, self._services, source, chosen, device, build_for_device))
