"""What the backends for Intel GPUs and the CPU share: Intel's Triton, then the hooks `xpu_compile` and `xpu_launch`."""

from __future__ import annotations

import abc
import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xpu_core._backends.gpu import index_getter
from xpu_core._backends.native import NativeCompiler, loaded_for_a_while
from xpu_core._backends.profiles import Profiler
from xpu_core._backends.protocol import Artifact, OnMiss, Services
from xpu_core._model.errors import BuildError, LimitError
from xpu_core._model.locks import cached_property
from xpu_core._model.targets import Target
from xpu_core._model.types import Device, Launcher
from xpu_core._model.variants import Variant, check_variant
from xpu_core._report.profile import Profile
from xpu_core._triton import debug_hooks, patches
from xpu_core._triton.backend import backend_class, gpu_target
from xpu_core._triton.capabilities import describe_arch
from xpu_core._triton.compatibility import understood
from xpu_core._triton.compiled import CompiledKernel
from xpu_core._triton.driver import Driver
from xpu_core._triton.ir.analysis import Analysis
from xpu_core._triton.lowering import Lowered, compile_in_process, lower, warm_worker
from xpu_core._triton.source import Source


@dataclass(frozen=True, kw_only=True)
class SpirvArtifact(Artifact):
    lowered: Lowered


class SpirvBackend(abc.ABC):
    def __init__(self, services: Services, devices: Sequence[Device], named: Sequence[Target]) -> None:
        self._services, self._named = services, list(named)
        self._native = NativeCompiler(services)
        self.devices: Mapping[int, Device] = {device.index: device for device in devices}
        self.current_index = index_getter(devices)
        self.key = self._native.key
        self._driver = self._new_driver()

    @abc.abstractmethod
    def targets(self, device: Device) -> list[Target]: ...

    @abc.abstractmethod
    def _new_driver(self) -> Driver:
        """What Triton is to see of the devices."""

    @abc.abstractmethod
    def _for_device(self, source: Source, chosen: SpirvArtifact, device: Device, on_miss: OnMiss) -> SpirvArtifact:
        """What the device runs, once a build has been chosen for the target."""

    def _device(self) -> Device:
        return self.devices[self.current_index()]

    def interface(self) -> Any:
        return self._driver.get_device_interface()

    @contextlib.contextmanager
    def attach(self, compile_: patches.Compile) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            with understood():
                undo.enter_context(patches.with_intel_backend(compile_, self._driver))
            if not any(self._services.cache.root.glob("*.program")):
                warm_worker(self._services.workers)  # the first kernel is sure to need one
            yield

    def source(self, src: Any, options: Mapping[str, Any] | None, origin: str) -> Source:
        with understood():
            return Source(src, options, backend_class()(gpu_target(describe_arch(self._device().target))), origin)

    def front_end(self, source: Source, target: Target, variant: Variant) -> str:
        return source.front_end(target, variant)

    def analyse(self, source: Source, target: Target, variant: Variant) -> Analysis:
        return self._lower(source, target, variant).analysis

    def build(self, source: Source, target: Target, variant: Variant, on_miss: OnMiss) -> SpirvArtifact:
        return self._finish(source, self._lower(source, target, variant), target, variant.mode, on_miss)

    def profile(self, source: Source, artifact: SpirvArtifact) -> Profile:
        def ttgir() -> str:
            return artifact.lowered.texts()["ttgir"]

        return self._profiler.of_build(source.kernel, source.key, artifact.build, artifact.target.features, ttgir)

    def spills_in_loop(self, artifact: SpirvArtifact) -> bool:
        return self._profiler.spills_in_loop(artifact.build)

    @cached_property
    def _profiler(self) -> Profiler:
        return Profiler(self._services)

    def new_kernel(self, source: Source, device: Device) -> Any:
        current_stream = self._driver.get_current_stream
        return CompiledKernel(source, lambda: current_stream(device.index))

    def describe_unbuilt(self, kernel: Any, source: Source, target: Target, variant: Variant) -> None:
        kernel.describe(self._lower(source, target, variant), target, None)

    def load(self, kernel: Any, source: Source, chosen: SpirvArtifact, device: Device, on_miss: OnMiss) -> None:
        config = self._services.config
        self._show_to_observers(kernel, source, chosen)
        running = chosen if config.build_only else self._for_device(source, chosen, device, on_miss)
        kernel.describe(running.lowered, chosen.target, chosen.build if chosen.target.is_gpu else None)
        if config.build_only:
            kernel.run = source.signature.make_run(lambda *args: None)
            return
        kernel.tell("kernel_load_start_hook")
        launcher = self._launcher(source, chosen, running, device)
        kernel.run = source.signature.make_run(launcher)
        weakref.finalize(kernel.run, launcher.close).atexit = False  # unloaded when nothing refers to `run` any more
        kernel.tell("kernel_load_end_hook")

    def launchers(
        self, source: Source, artifacts: Sequence[SpirvArtifact], device: Device
    ) -> contextlib.AbstractContextManager[list[Callable[..., None]]]:
        return loaded_for_a_while(self._services, source.kernel, artifacts, device)

    def _launcher(self, source: Source, chosen: SpirvArtifact, running: SpirvArtifact, device: Device) -> Launcher:
        return self._services.plugins.launch(source.kernel, running.build, device, self._services.config)

    def _lower(self, source: Source, target: Target, variant: Variant) -> Lowered:
        services = self._services
        return lower(source, target, variant, source.aliasing_for(variant), services.cache, services.workers)

    def _show_to_observers(self, kernel: Any, source: Source, chosen: SpirvArtifact) -> None:
        """Take the chosen variant through Triton's own `compile`, if a dump or a hook is waiting for that."""
        if debug_hooks.is_observed():
            variant = Variant(chosen.build.mode, chosen.build.num_warps, chosen.build.sub_group_size)
            own = compile_in_process(
                source, chosen.target, variant, chosen.lowered.aliasing, stock_features=chosen.lowered.stock_features
            )
            kernel.metadata_group = getattr(own, "metadata_group", {})  # it came with the hooks that read it

    def _finish(self, source: Source, lowered: Lowered, target: Target, mode: str, on_miss: OnMiss) -> SpirvArtifact:
        name, program = source.kernel.name, lowered.program
        check_variant(name, Variant(mode, program.num_warps, program.sub_group_size), target)
        if program.local_memory_bytes > target.local_memory_bytes:
            raise LimitError(
                f"Kernel {name} needs {program.local_memory_bytes} bytes of local memory, and {target.name} has "
                f"{target.local_memory_bytes}. Use smaller blocks or fewer stages"
            )
        if lowered.uses_fp64 and not target.has_fp64:
            raise LimitError(f"Kernel {name} uses float64, which {target.name} lacks. Use float32 tensors and casts")
        notes = []
        if lowered.stock_features:
            notes.append(
                f"This Triton cannot write {target.name}'s newest instructions for it, so it has general ones."
            )
        try:
            build = self._native.build(name, program, target, mode, on_miss)
        except BuildError as error:
            if lowered.has_asserts and not error.stopped and (error.crashed or "assert_fail" in error.log):
                error.cause += (
                    ". It has a device_assert or one of Inductor's bounds checks, which old compilers cannot build. "
                    "If yours is old, update the GPU driver, or run: xpu-core compiler install"
                )
            raise
        return SpirvArtifact(
            build=build,
            target=target,
            analysis=lowered.analysis,
            notes=tuple(notes),
            lowered=lowered,
        )
