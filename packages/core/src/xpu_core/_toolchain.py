"""Turning a source into a build of one variant, and a build into something that launches."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from xpu_core._cache import Cache, key_of
from xpu_core._config.model import Config
from xpu_core._devices import stream_getter
from xpu_core._errors import BuildError, LimitError
from xpu_core._native import NativeCompiler
from xpu_core._plugins import Plugins
from xpu_core._targets import Target
from xpu_core._triton import ttir, watchers
from xpu_core._triton.backend import backend_class, gpu_target
from xpu_core._triton.capabilities import describe_arch
from xpu_core._triton.compiled import CompiledKernel
from xpu_core._triton.lowering import Asserts, Lowered, compile_in_process, lower
from xpu_core._triton.misfit import understood
from xpu_core._triton.source import Source
from xpu_core._types import Build, Device
from xpu_core._variants import Variant, check_variant
from xpu_core._workers.pool import Workers

#: Called just before a native compiler really runs, so that the report can count builds.
OnMiss = Callable[[], None]


@dataclass(frozen=True)
class Artifact:
    """A build, with what core knows of it beyond what hooks see."""

    build: Build
    lowered: Lowered
    target: Target
    asserts_dropped: bool = False


class Toolchain:
    """Intel's Triton, then the hooks `xpu_compile` and `xpu_launch`."""

    def __init__(self, plugins: Plugins, config: Config, cache: Cache, workers: Workers, device: Device) -> None:
        self._plugins, self._config, self._cache, self._workers = plugins, config, cache, workers
        self._device = device
        self.native = NativeCompiler(plugins, config, cache, workers)
        #: Changes with anything outside the source and the target that can change a build.
        self.key = self.native.key

    def source(self, src: Any, options: Any, origin: str) -> Source:
        with understood():
            return Source(src, options, backend_class()(gpu_target(describe_arch(self._device.target))), origin)

    def front_end(self, source: Source, target: Target, variant: Variant) -> str:
        return source.front_end(target, variant)

    def lower(self, source: Source, target: Target, variant: Variant, asserts: Asserts | None = None) -> Lowered:
        asserts = asserts or self._asserts(source, target, variant)
        return lower(source, target, variant, asserts, self._cache, self._workers)

    def build(self, source: Source, target: Target, variant: Variant, on_miss: OnMiss) -> Artifact:
        asserts = self._asserts(source, target, variant)
        lowered = self.lower(source, target, variant, asserts)
        try:
            return self._finish(source, lowered, target, variant.mode, on_miss, asserts == "drop")
        except BuildError as error:
            if error.stopped or target.kind == "cpu" or not lowered.has_asserts:
                raise
            if not self._may_drop_asserts(source, target):
                error.cause += ". It has a device_assert, which some compilers cannot build: turn debug off"
                raise
            compiler_lacks_asserts = error.crashed or "assert_fail" in error.log
        artifact = self._finish(
            source, self.lower(source, target, variant, "drop"), target, variant.mode, on_miss, True
        )
        if compiler_lacks_asserts:
            self._cache.put("fact", self._lacks_asserts_key(target), (True, b""))
        return artifact

    def for_device(self, source: Source, tuned: Artifact, device: Device, on_miss: OnMiss) -> Artifact:
        """What the device runs. The CPU takes the target's SPIR-V, unless that has instructions that it lacks."""
        if tuned.target == device.target:
            return tuned
        mode = device.target.grf_modes[0]
        if tuned.lowered.gpu_only or tuned.lowered.has_asserts or tuned.asserts_dropped:
            variant = Variant(mode, tuned.build.num_warps, tuned.build.sub_group_size)
            return self.build(source, device.target, variant, on_miss)
        return self._finish(source, tuned.lowered, device.target, mode, on_miss, False)

    def load(self, source: Source, artifact: Artifact, device: Device) -> Callable[..., None]:
        """A `CompiledKernel.run`. The kernel is unloaded when nothing refers to that function any more."""
        launcher = self._plugins.launch(source.kernel, artifact.build, device, self._config)
        run = source.signature.make_run(launcher)
        weakref.finalize(run, launcher.close).atexit = False
        return run

    @contextlib.contextmanager
    def launchers(
        self, source: Source, artifacts: Sequence[Artifact], device: Device
    ) -> Iterator[list[Callable[..., None]]]:
        """Builds that are loaded for a while, each as `launch(x, y, z, stream, *values)`."""
        with contextlib.ExitStack() as stack:
            loads = (self._plugins.launch(source.kernel, item.build, device, self._config) for item in artifacts)
            yield [stack.enter_context(contextlib.closing(launcher)) for launcher in loads]

    def new_kernel(self, source: Source, device: Device) -> Any:
        current_stream = stream_getter(device)
        return CompiledKernel(source, lambda: current_stream(device.index))

    def describe(self, kernel: Any, running: Artifact, tuned: Artifact) -> None:
        """Show Triton the program that runs, and the register figures of the build for the GPU."""
        kernel.describe(running.lowered, tuned.target, tuned.build if tuned.target.kind != "cpu" else None)

    def show_to_observers(self, kernel: Any, source: Source, tuned: Artifact) -> None:
        """Take the chosen variant through Triton's own `compile`, if a dump or a hook is waiting for that."""
        if watchers.is_observed():
            variant = Variant(tuned.build.mode, tuned.build.num_warps, tuned.build.sub_group_size)
            asserts = "drop" if tuned.asserts_dropped else self._asserts(source, tuned.target, variant)
            own = compile_in_process(
                source, tuned.target, variant, asserts, stock_features=tuned.lowered.stock_features
            )
            kernel.metadata_group = getattr(own, "metadata_group", {})  # it came with the hooks that read it

    def tell_of_load(self, kernel: Any, hook: str) -> None:
        kernel.tell(hook)

    def describe_unbuilt(self, kernel: Any, lowered: Lowered, target: Target) -> None:
        kernel.describe(lowered, target, None)

    def _finish(
        self, source: Source, lowered: Lowered, target: Target, mode: str, on_miss: OnMiss, asserts_dropped: bool
    ) -> Artifact:
        name, program = source.kernel.name, lowered.program
        check_variant(name, Variant(mode, program.num_warps, program.sub_group_size), target)
        if program.local_memory_bytes > target.local_memory_bytes:
            raise LimitError(
                f"Kernel {name} needs {program.local_memory_bytes} bytes of local memory, and {target.name} has "
                f"{target.local_memory_bytes}. Use smaller blocks or fewer stages"
            )
        if lowered.uses_fp64 and not target.has_fp64:
            raise LimitError(f"Kernel {name} uses float64, which {target.name} lacks. Use float32 tensors and casts")
        build = self.native.build(name, program, target, mode, on_miss)
        return Artifact(build, lowered, target, asserts_dropped)

    def _asserts(self, source: Source, target: Target, variant: Variant) -> Asserts:
        if not source.options.get("debug") and not source.editor:
            return "keep"  # there are none
        present, _ = self._cache.fetch(
            "fact", key_of("asserts", source.key), lambda: (ttir.has_asserts(source.front_end(target, variant)), b"")
        )
        if not present:
            return "keep"
        if target.kind == "cpu":
            if source.src.ext == "ttgir" and source.language == "TRITON":
                raise BuildError(f"The asserts in {source.kernel.location} cannot run on the CPU. Give its .ttir file")
            return "uniform"
        must_drop = self._may_drop_asserts(source, target) and self._cache.get("fact", self._lacks_asserts_key(target))
        return "drop" if must_drop else "keep"

    def _may_drop_asserts(self, source: Source, target: Target) -> bool:
        """An assert that a user wrote is never dropped from a build that runs."""
        return source.kernel.origin == "inductor" or self._device.kind == "cpu" or target != self._device.target

    def _lacks_asserts_key(self, target: Target) -> str:
        return key_of("lacks asserts", self.key, target.name, target.compiler)
