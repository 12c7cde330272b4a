"""The toolchain for NVIDIA GPUs. Triton builds, caches and launches as always; policies choose warps and `maxnreg`."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
import triton
from triton.compiler import compiler
from triton.runtime.errors import OutOfResources

from xpu_core._errors import BuildError, LimitError
from xpu_core._targets import Target
from xpu_core._toolchain import Artifact, OnMiss, Toolchain
from xpu_core._triton import ttir
from xpu_core._triton.backend import stock_compile
from xpu_core._triton.lowering import Asserts, Lowered
from xpu_core._triton.source import Source
from xpu_core._types import Build, Device, Param, Program
from xpu_core._variants import Variant

_SPILL_SLOT_BYTES = 4 * 32  # Triton counts 32-bit slots of one lane, and our reports count a whole warp's bytes


_building: set[int] = set()
_building_lock = threading.Lock()


@contextlib.contextmanager
def _quiet(backend: ModuleType) -> Iterator[None]:
    """The backend prints a kernel's whole PTX when ptxas refuses it, as it may a trial's cap. The error has the cause.

    Redirecting standard output would silence the user's other threads, so the module gets a `print` of its own.
    """

    def print_unless_building(*values: object, **options: Any) -> None:
        if threading.get_ident() not in _building:
            print(*values, **options)

    with _building_lock:
        _building.add(threading.get_ident())
        vars(backend)["print"] = print_unless_building
    try:
        yield
    finally:
        with _building_lock:
            _building.remove(threading.get_ident())
            if not _building:
                del vars(backend)["print"]


class _Chosen:
    """Stands for Triton's own `CompiledKernel`, which the measure policy can replace after the first launch."""

    def __init__(self) -> None:
        self.chosen: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.chosen, name)

    def __getitem__(self, grid: Sequence[int]) -> Any:
        return compiler.CompiledKernel.__getitem__(self, (*grid, 1, 1)[:3])


class _CudaSource(Source):
    """Remembers the current device, which trial builds in other threads would not inherit."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.device_index = torch.cuda.current_device()


def _device_of(source: Source) -> int:
    assert isinstance(source, _CudaSource)
    return source.device_index


class CudaToolchain(Toolchain):
    def source(self, src: Any, options: Any, origin: str) -> Source:
        source = _CudaSource(src, options, self._backend(), origin)
        if source.options.get("maxnreg"):  # the kernel's own cap fixes the mode, as its own grf_mode would
            source.kernel = replace(source.kernel, grf_mode="auto")
        return source

    def front_end(self, source: Source, target: Target, variant: Variant) -> str:
        return source.run_front_end(self._backend(), _options(source, variant))

    def lower(self, source: Source, target: Target, variant: Variant, asserts: Asserts | None = None) -> Lowered:
        try:
            with torch.cuda.device(_device_of(source)), _quiet(sys.modules[type(self._backend()).__module__]):
                kernel = stock_compile(source.src, None, _options(source, variant))
        except triton.CompilationError:
            raise
        except Exception as cause:
            lines = str(cause).strip().splitlines() or [repr(cause)]
            error = BuildError(next((line for line in lines if "fatal" in line), lines[0]), log=str(cause))
            error.kernel, error.stage = source.kernel.name, f"ptxas for {target.name}, {variant}"
            raise error from cause
        text, names, kinds = kernel.asm["ttir"], source.src.fn.arg_names, source.src.signature
        places = _places(source)
        params = [Param(names[at], "ptr" if kinds[names[at]][0] == "*" else kinds[names[at]], 0) for at in places or ()]
        return Lowered(
            program=Program(
                name=kernel.name,
                spirv=b"",
                params=tuple(params),
                num_warps=variant.num_warps,
                sub_group_size=32,
                local_memory_bytes=kernel.metadata.shared,
            ),
            key=kernel.hash,
            metadata={"kernel": kernel},
            packed_texts=b"",
            digest=ttir.digest(text),
            has_asserts=ttir.has_asserts(text),
            uses_fp64=False,
            gpu_only=True,
            warp_bound=ttir.why_warp_bound(text, variant.num_warps),
            unrepeatable="it takes tuples or descriptors" if places is None else ttir.why_unrepeatable(text),
            live_bytes=0,
        )

    def build(self, source: Source, target: Target, variant: Variant, on_miss: OnMiss) -> Artifact:
        began = time.perf_counter()
        lowered = self.lower(source, target, variant)
        kernel = lowered.metadata["kernel"]

        def first_build() -> tuple[float, bytes]:
            on_miss()
            return round(time.perf_counter() - began, 3), b""

        seconds, _ = self._cache.fetch("fact", kernel.hash, first_build)
        try:
            with torch.cuda.device(_device_of(source)):
                torch.cuda.mem_get_info()  # gives this thread the device's context, which Triton loads into
                kernel._init_handles()
        except OutOfResources as error:
            raise LimitError(f"Kernel {source.kernel.name} with {variant}: {error}") from None
        build = Build(
            program=lowered.program,
            binary=kernel.kernel,
            mode=variant.mode,
            registers=kernel.n_regs,
            spill_bytes=kernel.n_spills * _SPILL_SLOT_BYTES,
            occupancy=target.occupancy(kernel.n_regs, variant.num_warps, kernel.metadata.shared),
            build_seconds=seconds,
        )
        return Artifact(build, lowered, target)

    def load(self, source: Source, artifact: Artifact, device: Device) -> Callable[..., None]:
        kernel = artifact.lowered.metadata["kernel"]
        launch, function, metadata = kernel.run, kernel.function, kernel.packed_metadata

        def run(x: int, y: int, z: int, stream: int, _function: object, _metadata: object, *rest: Any) -> None:
            launch(x, y, z, stream, function, metadata, *rest)  # the caller's may be those of an earlier variant

        return run

    @contextlib.contextmanager
    def launchers(
        self, source: Source, artifacts: Sequence[Artifact], device: Device
    ) -> Iterator[list[Callable[..., None]]]:
        places, count = _places(source) or [], len(source.src.fn.arg_names)

        def flat(run: Callable[..., None]) -> Callable[..., None]:
            def launch(x: int, y: int, z: int, stream: int, *values: Any) -> None:
                given = dict(zip(places, values, strict=True))
                run(x, y, z, stream, None, None, None, None, None, *map(given.get, range(count)))

            return launch

        yield [flat(self.load(source, artifact, device)) for artifact in artifacts]

    def show_to_observers(self, kernel: Any, source: Source, tuned: Artifact) -> None:
        """Triton's own `compile` has built every variant."""

    def tell_of_load(self, kernel: Any, hook: str) -> None:
        """Triton's own kernel has."""

    def new_kernel(self, source: Source, device: Device) -> Any:
        return _Chosen()

    def describe(self, kernel: Any, running: Artifact, tuned: Artifact) -> None:
        self.describe_unbuilt(kernel, running.lowered, running.target)

    def describe_unbuilt(self, kernel: Any, lowered: Lowered, target: Target) -> None:
        kernel.chosen = lowered.metadata["kernel"]

    def _backend(self) -> Any:
        return compiler.make_backend(triton.runtime.driver.active.get_current_target())


def _options(source: Source, variant: Variant) -> dict[str, Any]:
    cap = {} if variant.mode == "auto" else {"maxnreg": int(variant.mode)}
    return {**source.options, "num_warps": variant.num_warps, **cap}


def _places(source: Source) -> list[int] | None:
    """The index of each run-time value among the kernel's arguments, or None where some lie inside others."""
    places = [expression.removeprefix("a") for expression in source.signature.expressions()]
    return [int(place) for place in places] if all(map(str.isdecimal, places)) else None
