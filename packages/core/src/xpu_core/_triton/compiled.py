"""Our subclass of Triton's `CompiledKernel`, and build errors in the types that Triton's autotuner expects."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

from triton.compiler import compiler
from triton.runtime import errors
from triton.runtime.errors import OutOfResources

from xpu_core._formats.zebin import MAGIC as ZEBIN_MAGIC
from xpu_core._model.errors import BuildError, LimitError, overflows_scratch
from xpu_core._model.locks import cached_property
from xpu_core._model.targets import Target
from xpu_core._model.types import Build
from xpu_core._triton.backend import build_flags, gpu_target
from xpu_core._triton.capabilities import describe_arch
from xpu_core._triton.debug_hooks import knob
from xpu_core._triton.lowering import Lowered
from xpu_core._triton.source import Source


@functools.cache
def _metadata_type(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("KernelMetadata", fields)


class CompiledKernel(compiler.CompiledKernel):  # type: ignore[misc]
    """Already built and loaded. `n_spills` is in bytes, as with Intel's driver, and 0 where there is no target."""

    __getattribute__ = object.__getattribute__  # the base class overrides this to load lazily, which slows every access
    run: Any = None

    def __init__(self, source: Source, stream: Callable[[], int]) -> None:
        self.src = source.src
        self.name = source.kernel.name
        self.metadata_group: dict[str, str] = {}
        self._stream = stream

    def describe(self, lowered: Lowered, target: Target, tuned: Build | None) -> None:
        """Fill in Triton's attributes from the program that runs, and registers and spills from the `tuned` build."""
        values = {name: tuple(value) if isinstance(value, list) else value for name, value in lowered.metadata.items()}
        flags = (tuned or lowered).program.build_flags
        values |= {
            "hash": lowered.key,
            "target": gpu_target(describe_arch(target)),
            "build_flags": build_flags(tuned.mode, flags) if tuned else flags,
            "grf_mode": tuned.mode if tuned else "default",
        }
        self.metadata = self.packed_metadata = _metadata_type(tuple(sorted(values)))(**values)
        self.name, self.hash, self.kernel = lowered.program.name, lowered.key, lowered.program.spirv
        self.module = self.function = id(self)
        self.n_regs, self.n_spills = (tuned.registers, tuned.spill_bytes) if tuned else (0, 0)
        self.n_max_threads = target.max_work_group_size
        self._lowered, self._native = lowered, tuned.binary if tuned else b""
        self.__dict__.pop("asm", None)

    @cached_property
    def asm(self) -> dict[str, Any]:
        native = {"zebin": self._native} if self._native.startswith(ZEBIN_MAGIC) else {}
        return compiler.AsmDict({**self._lowered.texts(), "spv": self.kernel, **native})  # type: ignore[no-any-return]

    def _init_handles(self) -> None:
        """Nothing to do: the kernel is already loaded."""

    def __del__(self) -> None:
        """Overrides newer base classes, which would unload through Triton's driver a kernel that it never loaded."""
        if self.metadata_group:
            self.tell("kernel_unload_hook")

    def tell(self, hook: str) -> None:
        """Call one of Triton's load and unload hooks, if it is set."""
        if call := knob(f"runtime.{hook}"):
            loaded = None if hook == "kernel_load_start_hook" else id(self)
            call(loaded, loaded, self.name, self.metadata_group, self.hash)

    def __getitem__(self, grid: Sequence[int]) -> Callable[..., None]:
        runner = super().__getitem__((*grid, 1, 1)[:3])
        return lambda *args, stream=None: runner(*args, stream=self._stream() if stream is None else stream)


class _KernelTooLarge(LimitError, OutOfResources):  # type: ignore[misc]
    __init__ = Exception.__init__
    __reduce__ = Exception.__reduce__


class _BuildTooLarge(BuildError, OutOfResources):  # type: ignore[misc]
    __reduce__ = Exception.__reduce__

    def __init__(self, *args: object) -> None:
        Exception.__init__(self, *args)


class _BuildRefused(BuildError, getattr(errors, "IntelGPUError", errors.TritonError)):  # type: ignore[misc]
    __reduce__ = Exception.__reduce__

    def __init__(self, *args: object) -> None:
        Exception.__init__(self, *args)


def skippable(error: LimitError | BuildError) -> Exception:
    """A copy of the error that is also an instance of Triton's own type, so that autotuners skip the config."""
    kind: type[Exception] = _KernelTooLarge
    if isinstance(error, BuildError):
        if not overflows_scratch(error) and (error.stopped or not str(error.stage).startswith("native")):
            return error
        kind = _BuildTooLarge if overflows_scratch(error) else _BuildRefused
    converted = kind(*error.args)
    converted.__dict__.update(vars(error))
    return converted
