"""Triton's own backend and launcher for NVIDIA GPUs."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import triton
from triton._C.libtriton import passes
from triton.compiler import compiler
from triton.runtime.errors import OutOfResources

from xpu_core._build.keys import code_of, key_of
from xpu_core._model.errors import BuildError, LimitError
from xpu_core._model.locks import cached_property
from xpu_core._model.targets import Target
from xpu_core._model.types import Program
from xpu_core._model.variants import Variant
from xpu_core._triton.backend import stock_compile
from xpu_core._triton.conventions import Signature
from xpu_core._triton.ir.order import Aliasing, with_barriers
from xpu_core._triton.passes import barrier_in, with_edited_ir
from xpu_core._triton.patches import without_prints
from xpu_core._triton.source import Source
from xpu_core._triton.steering import run_passes


class KernelProxy:
    """Stands for Triton's own `CompiledKernel`, which a timed policy can replace after the first launch."""

    def __init__(self) -> None:
        self.chosen: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.chosen, name)

    def __getitem__(self, grid: Sequence[int]) -> Any:
        return compiler.CompiledKernel.__getitem__(self, (*grid, 1, 1)[:3])


def current_backend() -> Any:
    return compiler.make_backend(triton.runtime.driver.active.get_current_target())


def compile_quietly(source: Source, options: Mapping[str, Any], target: Target, variant: Variant) -> Any:
    """Triton's own `CompiledKernel`, not yet loaded."""
    src = source.src if source.is_file else source.rewritten_src(target)
    if (aliasing := source.aliasing_for(variant)) and not source.is_file:
        src = _ordered(src, aliasing, options["num_warps"] * 32)
    try:
        with without_prints(sys.modules[type(current_backend()).__module__]):
            return stock_compile(src, None, options)
    except triton.CompilationError:
        raise
    except Exception as cause:
        lines = str(cause).strip().splitlines() or [repr(cause)]
        error = BuildError(next((line for line in lines if "fatal" in line), lines[0]), log=str(cause))
        error.kernel, error.stage = source.kernel.name, f"ptxas for {target.name}, {variant}"
        raise error from cause


def _ordered(src: Any, aliasing: Aliasing, threads: int) -> Any:
    """A copy of an `ASTSource` whose IR has the barriers that keep its accesses in order."""

    def add_barriers(module: Any) -> str:
        run_passes(module, (passes.common.add_inliner, passes.common.add_cse, passes.common.add_symbol_dce))
        return with_barriers(str(module), aliasing, threads, barrier_in(module.context))

    return with_edited_ir(src, add_barriers, key_of(code_of(__package__), aliasing))


def loaded(program: Program, cubin: bytes) -> Any:
    """Triton's `CompiledKernel` for the program, with this native code loaded on the current device."""
    kernel = program.triton_kernel
    if cubin != kernel.kernel:  # a plugin has built its own
        kernel = copy.copy(kernel)
        kernel.kernel, kernel.module = cubin, None
    try:
        kernel._init_handles()
    except OutOfResources as error:
        raise LimitError(f"Kernel {program.name} with {program.num_warps} warps: {error}") from None
    return kernel


class CudaLauncher:
    """Triton's own launcher, behind the flat arguments that `xpu_launch` promises."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        #: As `CompiledKernel.run`.
        self.run = run_of(kernel)

    def __call__(self, grid_x: int, grid_y: int, grid_z: int, stream: int, /, *values: Any) -> None:
        self.run(grid_x, grid_y, grid_z, stream, None, None, None, None, None, *self._nest(values))

    @cached_property
    def _nest(self) -> Callable[[Sequence[Any]], list[Any]]:
        return Signature(self._kernel.src).nest

    def close(self) -> None:
        """Triton unloads a kernel when nothing refers to it."""


def run_of(kernel: Any) -> Callable[..., None]:
    """The kernel's `run`, for a caller whose function and metadata may be those of an earlier variant."""
    launch, function, metadata = kernel.run, kernel.function, kernel.packed_metadata

    def run(x: int, y: int, z: int, stream: int, _function: object, _metadata: object, *rest: Any) -> None:
        launch(x, y, z, stream, function, metadata, *rest)

    return run
