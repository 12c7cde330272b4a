"""The backend for NVIDIA GPUs. Triton builds, caches and launches as always; policies choose warps and `maxnreg`."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from xpu_core._backends.gpu import index_getter
from xpu_core._backends.protocol import Artifact, OnMiss, Services
from xpu_core._build.keys import key_of
from xpu_core._model.errors import ConfigError
from xpu_core._model.targets import Target
from xpu_core._model.types import Build, Device, Param, Program
from xpu_core._model.variants import Variant
from xpu_core._report.profile import Profile
from xpu_core._triton import nvidia, patches
from xpu_core._triton.bypass import Bypass
from xpu_core._triton.driver import GPU_CACHE_FLUSH_BYTES
from xpu_core._triton.ir.analysis import Analysis, analyse
from xpu_core._triton.source import Source

_NO_PROFILES = "A profile reads Intel's machine code. Use --device cpu with a target, such as --target bmg"
_SPILL_SLOT_BYTES = 4 * 32  # Triton counts 32-bit slots of one lane, and our reports count a whole warp's bytes


@dataclass(frozen=True, kw_only=True)
class CudaArtifact(Artifact):
    #: Triton's own `CompiledKernel`, loaded.
    kernel: Any


class _CudaSource(Source):
    """Remembers the current device, which trial builds in other threads would not inherit."""

    def __init__(self, src: Any, options: Mapping[str, Any] | None, origin: str) -> None:
        super().__init__(src, options, nvidia.current_backend(), origin)
        self.device_index = torch.cuda.current_device()
        if self.options.get("maxnreg"):  # the kernel's own cap fixes the mode, as its own grf_mode would
            self.kernel = replace(self.kernel, grf_mode="auto")


class CudaBackend:
    bypass: Bypass | None = None
    cache_flush_bytes = GPU_CACHE_FLUSH_BYTES
    key = "cuda"  # the source's key covers Triton, and the target's covers ptxas

    def __init__(self, services: Services, devices: Sequence[Device]) -> None:
        if services.config.profile:
            raise ConfigError(_NO_PROFILES)
        self._services = services
        self.devices: Mapping[int, Device] = {device.index: device for device in devices}
        self.current_index = index_getter(devices)

    def targets(self, device: Device) -> list[Target]:
        return [device.target]

    def interface(self) -> Any:
        return torch.cuda

    def attach(self, compile_: patches.Compile) -> contextlib.AbstractContextManager[None]:
        return patches.with_cuda_backend(compile_)

    def source(self, src: Any, options: Mapping[str, Any] | None, origin: str) -> Source:
        return _CudaSource(src, options, origin)

    def front_end(self, source: Source, target: Target, variant: Variant) -> str:
        return source.run_front_end(nvidia.current_backend(), _options(source, variant))

    def analyse(self, source: Source, target: Target, variant: Variant) -> Analysis:
        return _analysis(source, _compile(source, target, variant))

    def build(self, source: Source, target: Target, variant: Variant, on_miss: OnMiss) -> CudaArtifact:
        began = time.perf_counter()
        kernel = _compile(source, target, variant)

        def first_build() -> tuple[float, bytes]:
            on_miss()
            return round(time.perf_counter() - began, 3), b""

        seconds, _ = self._services.cache.fetch("fact", key_of("build seconds", kernel.hash), first_build)
        with _on_device_of(source):
            torch.cuda.mem_get_info()  # gives this thread the device's context, which Triton loads into
            nvidia.load(kernel, f"Kernel {source.kernel.name} with {variant}")
        build = Build(
            program=_program(source, kernel),
            binary=kernel.kernel,
            mode=variant.mode,
            registers=kernel.n_regs,
            spill_bytes=kernel.n_spills * _SPILL_SLOT_BYTES,
            occupancy=target.occupancy(kernel.n_regs, variant.num_warps, kernel.metadata.shared),
            build_seconds=seconds,
        )
        return CudaArtifact(build=build, target=target, analysis=_analysis(source, kernel), kernel=kernel)

    def profile(self, source: Source, artifact: CudaArtifact) -> Profile:
        raise ConfigError(_NO_PROFILES)

    def spills_in_loop(self, artifact: CudaArtifact) -> bool:
        raise ConfigError(_NO_PROFILES)

    def new_kernel(self, source: Source, device: Device) -> Any:
        return nvidia.KernelProxy()

    def describe_unbuilt(self, kernel: Any, source: Source, target: Target, variant: Variant) -> None:
        kernel.chosen = _compile(source, target, variant)

    def load(self, kernel: Any, source: Source, chosen: CudaArtifact, device: Device, on_miss: OnMiss) -> None:
        kernel.chosen = chosen.kernel
        build_only = self._services.config.build_only
        kernel.run = source.signature.make_run(lambda *args: None) if build_only else nvidia.run_of(chosen.kernel)

    @contextlib.contextmanager
    def launchers(
        self, source: Source, artifacts: Sequence[CudaArtifact], device: Device
    ) -> Iterator[list[Callable[..., None]]]:
        places, count = _places(source) or [], len(source.signature.names)

        def flat(run: Callable[..., None]) -> Callable[..., None]:
            def launch(x: int, y: int, z: int, stream: int, *values: Any) -> None:
                given = dict(zip(places, values, strict=True))
                run(x, y, z, stream, None, None, None, None, None, *map(given.get, range(count)))

            return launch

        yield [flat(nvidia.run_of(artifact.kernel)) for artifact in artifacts]


def _on_device_of(source: Source) -> Any:
    assert isinstance(source, _CudaSource)
    return torch.cuda.device(source.device_index)


def _compile(source: Source, target: Target, variant: Variant) -> Any:
    with _on_device_of(source):
        stage = f"ptxas for {target.name}, {variant}"
        return nvidia.compile_quietly(source, _options(source, variant), source.aliasing_for(variant), stage)


def _options(source: Source, variant: Variant) -> dict[str, Any]:
    cap = {} if variant.mode == "auto" else {"maxnreg": int(variant.mode)}
    return {**source.options, "num_warps": variant.num_warps, **cap}


def _analysis(source: Source, kernel: Any) -> Analysis:
    analysis = analyse(kernel.asm["ttir"], kernel.metadata.num_warps)
    return replace(analysis, unrepeatable="it takes tuples or descriptors") if _places(source) is None else analysis


def _program(source: Source, kernel: Any) -> Program:
    """A policy reads the warps and the local memory here. There is no SPIR-V."""
    names, kinds = source.signature.names, source.src.signature
    passed = [names[place] for place in _places(source) or ()]
    return Program(
        name=kernel.name,
        spirv=b"",
        params=tuple(Param(name, "ptr" if kinds[name][0] == "*" else kinds[name], 0) for name in passed),
        num_warps=kernel.metadata.num_warps,
        sub_group_size=32,
        local_memory_bytes=kernel.metadata.shared,
    )


def _places(source: Source) -> list[int] | None:
    """The index of each run-time value among the kernel's arguments, or None where some lie inside others."""
    places = [expression.removeprefix("a") for expression in source.signature.expressions()]
    return [int(place) for place in places] if all(map(str.isdecimal, places)) else None
