"""Loads and launches through Intel's own Triton driver, for `launcher="triton"`. It compiles C++ on first use."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib.metadata
import inspect
import os
import textwrap
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

from triton.compiler.compiler import CompiledKernel

from xpu_core._formats.spirv import MAGIC
from xpu_core._model.errors import ArgumentError, LaunchError, MissingComponentError
from xpu_core._model.locks import ProcessLock
from xpu_core._model.types import Device, Program
from xpu_core._triton.backend import build_flags
from xpu_core._triton.compatibility import unknown_triton

#: The parameters of `load_binary`, by their number.
_LOAD_FORMS = {
    4: ("name", "binary", "shared", "device"),
    5: ("name", "binary", "shared", "flags", "device"),
    6: ("name", "binary", "shared", "flags", "is_spirv", "device"),
    7: ("name", "binary", "shared", "flags", "is_spirv", "device", "arch"),
}
_NATIVE_VARIABLE = "TRITON_XPU_GEN_NATIVE_CODE"
_lock = ProcessLock()


class KernelMetadata(NamedTuple):
    """The metadata fields that any version of Triton's launcher reads."""

    name: str
    num_warps: int
    threads_per_warp: int
    shared: int
    build_flags: str
    num_ctas: int = 1
    cluster_dims: tuple[int, ...] = (1, 1, 1)
    cache_dir: str = os.curdir


class Loaded(NamedTuple):
    """A loaded kernel. Its handles are freed when they are garbage-collected."""

    module: Any
    function: Any
    #: 0 where the driver does not know them.
    registers: int
    spill_bytes: int


@functools.cache
def intel_driver() -> Any:
    from triton.backends.intel.driver import XPUDriver

    return XPUDriver()


def intel_utils() -> Any:
    with _needs_host_compiler():
        return intel_driver().utils  # compiled on first access


@functools.cache
def has_intel_utils() -> bool:
    try:
        intel_utils()
    except MissingComponentError:
        return False
    return True


@functools.cache
def load_parameters(kernel_class: type = CompiledKernel) -> tuple[str, ...]:
    """`load_binary` is native code with no signature, so this counts the arguments in Triton's own call of it."""
    source = textwrap.dedent(inspect.getsource(kernel_class._init_handles))  # type: ignore[attr-defined]
    for node in ast.walk(ast.parse(source)):
        is_load = isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "load_binary"
        if is_load and (form := _LOAD_FORMS.get(len(vars(node)["args"]))):
            return form
    raise unknown_triton("it loads kernels in an unknown way")


def load(program: Program, binary: bytes, mode: str, device: Device) -> Loaded:
    """Load SPIR-V or native code. Any mode but `default` stops the driver from rebuilding a kernel that spills."""
    form, is_spirv = load_parameters(), binary.startswith(MAGIC)
    values = {
        "name": program.name,
        "binary": binary,
        "shared": program.local_memory_bytes,
        "flags": build_flags(mode, program.build_flags),
        "is_spirv": is_spirv,
        "device": device.index,
        "arch": device.target.name,
    }
    load_binary = intel_utils().load_binary
    with contextlib.nullcontext() if "is_spirv" in form else _native_variable(not is_spirv):
        module, function, registers, spill_bytes, *_ = load_binary(*(values[name] for name in form))
    return Loaded(module, function, registers, spill_bytes)


class StockLauncher:
    """Triton's launcher, made for a signature that is already flat and has no constants."""

    def __init__(self, program: Program, loaded: Loaded, mode: str) -> None:
        visible = [param for param in program.params if not param.hidden]
        types = {f"a{n}": "*i8" if param.type == "ptr" else param.type for n, param in enumerate(visible)}
        source = SimpleNamespace(
            signature=types, constants={}, fn=SimpleNamespace(arg_names=list(types), constexprs=())
        )
        self._metadata = KernelMetadata(
            name=program.name,
            num_warps=program.num_warps,
            threads_per_warp=program.sub_group_size,
            shared=sum(param.size_bytes for param in program.params if param.type == "local"),
            build_flags=build_flags(mode, program.build_flags),
        )
        self._loaded: Loaded | None = loaded
        with _needs_host_compiler():
            self._launch = intel_driver().launcher_cls(source, self._metadata)

    def __call__(self, grid_x: int, grid_y: int, grid_z: int, stream: int, /, *args: Any) -> None:
        loaded, metadata = self._loaded, self._metadata
        if loaded is None:
            raise LaunchError(f"Kernel {metadata.name} has been unloaded. Launch it through an active runtime")
        try:
            if stream <= 0 or min(grid_x, grid_y, grid_z) < 0:
                raise ValueError("it needs a grid with no negative size, and the address of a SYCL queue")
            if grid_x and grid_y and grid_z:
                self._launch(grid_x, grid_y, grid_z, stream, loaded.function, metadata, None, None, None, *args)
        except (TypeError, ValueError, OverflowError) as error:
            raise ArgumentError(f"Triton's launcher refused the arguments of kernel {metadata.name}: {error}") from None

    def close(self) -> None:
        self._loaded = None


@contextlib.contextmanager
def _native_variable(native: bool) -> Iterator[None]:
    """Before Triton 3.4, only this variable tells the loader that its input is native code.

    `os.environ` is untouched.
    """
    with _lock():
        os.putenv(_NATIVE_VARIABLE, str(int(native)))
        try:
            yield
        finally:
            if _NATIVE_VARIABLE in os.environ:
                os.putenv(_NATIVE_VARIABLE, os.environ[_NATIVE_VARIABLE])
            else:
                os.unsetenv(_NATIVE_VARIABLE)


@contextlib.contextmanager
def _needs_host_compiler() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # it raises AssertionError for missing headers, and others for a missing compiler
        has_ours = importlib.metadata.entry_points(group="xpu_core", name="l0")
        remedy = "see `xpu-core doctor`" if has_ours else 'pip install "xpu-core[driver]"'
        raise MissingComponentError(
            f"Triton's own driver did not start ({error!r}). It needs a C++ compiler and the headers of Python, SYCL "
            f"and Level Zero. xpu-core's driver can take its place: {remedy}"
        ) from error
