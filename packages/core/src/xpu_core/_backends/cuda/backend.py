"""The backend for NVIDIA GPUs: Triton's own compiler and cache, then the hooks `xpu_compile` and `xpu_launch`."""

from __future__ import annotations

import contextlib
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from xpu_core._backends.gpu import index_getter
from xpu_core._backends.native import NativeCompiler, loaded_for_a_while
from xpu_core._backends.protocol import Artifact, OnMiss, Services
from xpu_core._model.errors import ConfigError
from xpu_core._model.targets import Target
from xpu_core._model.types import Device, Param, Program
from xpu_core._model.variants import Variant
from xpu_core._report.profile import Profile
from xpu_core._triton import nvidia, patches
from xpu_core._triton.bypass import Bypass
from xpu_core._triton.driver import GPU_CACHE_FLUSH_BYTES
from xpu_core._triton.ir.analysis import Analysis, analyse
from xpu_core._triton.source import Source

_NO_PROFILES = "A profile reads Intel's machine code. Use --device cpu with a target, such as --target bmg"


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

    def __init__(self, services: Services, devices: Sequence[Device]) -> None:
        if services.config.profile:
            raise ConfigError(_NO_PROFILES)
        self._services, self._native = services, NativeCompiler(services)
        self.devices: Mapping[int, Device] = {device.index: device for device in devices}
        self.current_index = index_getter(devices)
        self.key = self._native.key

    def targets(self, device: Device) -> list[Target]:
        return [device.target]

    def interface(self) -> Any:
        return torch.cuda

    def attach(self, compile_: patches.Compile) -> contextlib.AbstractContextManager[None]:
        return patches.with_cuda_backend(compile_)

    def source(self, src: Any, options: Mapping[str, Any] | None, origin: str) -> Source:
        return _CudaSource(src, options, origin)

    def front_end(self, source: Source, target: Target, variant: Variant) -> str:
        return source.run_front_end(nvidia.current_backend(), _options(source, variant), target)

    def analyse(self, source: Source, target: Target, variant: Variant) -> Analysis:
        return _analysis(source, _compile(source, target, variant))

    def build(self, source: Source, target: Target, variant: Variant, on_miss: OnMiss) -> Artifact:
        began = time.perf_counter()
        compiled = _compile(source, target, variant)
        with _on_device_of(source):
            torch.cuda.mem_get_info()  # gives this thread the device's context, in which the code is loaded
            program = _program(source, compiled)
            build = self._native.build(source.kernel.name, program, target, variant.mode, on_miss, began)
        return Artifact(build=build, target=target, analysis=_analysis(source, compiled))

    def profile(self, source: Source, artifact: Artifact) -> Profile:
        raise ConfigError(_NO_PROFILES)

    def spills_in_loop(self, artifact: Artifact) -> bool:
        raise ConfigError(_NO_PROFILES)

    def new_kernel(self, source: Source, device: Device) -> Any:
        return nvidia.KernelProxy()

    def describe_unbuilt(self, kernel: Any, source: Source, target: Target, variant: Variant) -> None:
        kernel.chosen = _compile(source, target, variant)

    def load(self, kernel: Any, source: Source, chosen: Artifact, device: Device, on_miss: OnMiss) -> None:
        config = self._services.config
        with _on_device_of(source):
            launcher = self._services.plugins.launch(source.kernel, chosen.build, device, config)
            kernel.chosen = nvidia.loaded(chosen.build.program, chosen.build.binary)
        if isinstance(launcher, nvidia.CudaLauncher) and not config.build_only:
            kernel.run = launcher.run  # saves flattening the arguments only to nest them again
        else:
            kernel.run = source.signature.make_run((lambda *args: None) if config.build_only else launcher)
            weakref.finalize(kernel.run, launcher.close).atexit = False

    def launchers(
        self, source: Source, artifacts: Sequence[Artifact], device: Device
    ) -> contextlib.AbstractContextManager[list[Callable[..., None]]]:
        return loaded_for_a_while(self._services, source.kernel, artifacts, device)


def _on_device_of(source: Source) -> Any:
    assert isinstance(source, _CudaSource)
    return torch.cuda.device(source.device_index)


def _compile(source: Source, target: Target, variant: Variant) -> Any:
    with _on_device_of(source):
        return nvidia.compile_quietly(source, _options(source, variant), target, variant)


def _options(source: Source, variant: Variant) -> dict[str, Any]:
    cap = {} if variant.mode == "auto" else {"maxnreg": int(variant.mode)}
    return {**source.options, "num_warps": variant.num_warps, **cap}


def _analysis(source: Source, compiled: Any) -> Analysis:
    analysis = analyse(compiled.asm["ttir"], compiled.metadata.num_warps)
    is_flat = all(expression[1:].isdecimal() for expression in source.signature.expressions())
    return analysis if is_flat else replace(analysis, unrepeatable="it takes tuples or descriptors")


def _program(source: Source, compiled: Any) -> Program:
    return Program(
        name=compiled.name,
        spirv=b"",
        ptx=compiled.asm["ptx"],
        triton_kernel=compiled,
        params=tuple(Param(name, "ptr" if kind[0] == "*" else kind, 0) for name, kind in source.signature.leaves()),
        num_warps=compiled.metadata.num_warps,
        sub_group_size=32,
        local_memory_bytes=compiled.metadata.shared,
    )
