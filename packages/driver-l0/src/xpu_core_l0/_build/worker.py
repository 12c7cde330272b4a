"""The part of a build that runs in a worker, where the compiler may crash. Requests and replies are JSON."""

from __future__ import annotations

import dataclasses
import functools
import io
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from xpu_core import BuildError, read_zebin
from xpu_core_l0._build.empty_kernel import EMPTY_KERNEL
from xpu_core_l0._ze import device, loader
from xpu_core_l0._ze.handle import Context
from xpu_core_l0._ze.module import Kernel, Module

if TYPE_CHECKING:
    Reply = tuple[dict[str, object], bytes]

#: Without these, kernels for dg2, mtl and arl-h reach a tensor by 32-bit offsets, which wrap at 4 GB.
_64_BIT_FLAG, _OCLOC_64_BIT_FLAG = (f"-{api}-greater-than-4GB-buffer-required" for api in ("ze-opt", "cl-intel"))
#: Other undefined symbols are values that the driver patches in.
_BUILT_IN_PREFIXES = ("_Z", "__spirv_", "__builtin_", "__imf_", "__devicelib_")


def describe(request: Mapping[str, Any], data: bytes) -> Reply:
    """The driver's description of a GPU, and the threads for each register count if that varies.

    No API gives the latter, so it is read from builds of an empty kernel at each count.
    """
    context, gpu = _open(request["family"], request["device_id"])
    threads = []
    for size in gpu.register_sizes if gpu.variable_registers else ():
        flags = f"-ze-exp-register-file-size {size}"
        with Module(context.handle, gpu.handle, EMPTY_KERNEL, spirv_flags=flags) as module:
            threads += [(size, int(count)) for count in re.findall(rb"eu_thread_count: *(\d+)", module.native_binary())]
    return {"gpu": dataclasses.asdict(gpu), "threads": threads}, b""


def with_level_zero(request: Mapping[str, Any], spirv: bytes) -> Reply:
    context, gpu = _open(request["family"], request["device_id"])
    flags = f"{request['flags']} {_64_BIT_FLAG}"
    try:
        with (
            Module(context.handle, gpu.handle, spirv, spirv_flags=flags) as module,
            Kernel(module, request["name"]) as kernel,  # unresolved symbols show only here
        ):
            return _reply(request["name"], module.native_binary(), module.log, kernel.properties().spillMemSize)
    except loader.ZeError as error:
        if "Internal Compiler Error" in error.log:  # the compiler caught its own crash, so do not reuse this process
            print(error.log, flush=True)
            os.abort()
        raise BuildError(str(error), log=error.log) from None


def with_ocloc(request: Mapping[str, Any], spirv: bytes) -> Reply:
    with tempfile.TemporaryDirectory(prefix="xpu-core-ocloc-") as folder:
        Path(folder, "in.spv").write_bytes(spirv)
        command = [*request["ocloc"], "compile", "-file", "in.spv", "-spirv_input", "-device", request["device"]]
        command += ["-options", f"{request['flags']} {_OCLOC_64_BIT_FLAG}"]
        command += ["--format", "zebin", "-output", "out", "-output_no_suffix"]
        done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        log = done.stdout.decode(errors="replace")
        outputs = [path for path in (Path(folder, "out"), Path(folder, "out.bin")) if path.exists()]
        if done.returncode or not outputs:
            how = f"died of signal {-done.returncode}" if done.returncode < 0 else f"exited with {done.returncode}"
            stopped = -done.returncode in (signal.SIGKILL, signal.SIGTERM)
            raise BuildError(f"ocloc {how}", log=log, crashed=done.returncode < 0 and not stopped, stopped=stopped)
        binary = outputs[0].read_bytes()
    reply = _reply(request["name"], binary, log, None)
    if unresolved := _unresolved_functions(binary):
        lines = "".join(f"unresolved external symbol {name}\n" for name in unresolved)
        raise BuildError("the kernel calls functions that this ocloc lacks. Update it", log=lines + log)
    return reply


def _unresolved_functions(binary: bytes) -> list[str]:
    """The built-in functions that are left undefined. ocloc reports success, but no driver could load the kernel."""
    tables = [table for table in ELFFile(io.BytesIO(binary)).iter_sections() if isinstance(table, SymbolTableSection)]
    undefined = [
        symbol.name for table in tables for symbol in table.iter_symbols() if symbol["st_shndx"] == "SHN_UNDEF"
    ]
    return [name for name in undefined if name.startswith(_BUILT_IN_PREFIXES)]


def _reply(name: str, binary: bytes, log: str, spill_bytes: int | None) -> Reply:
    for kernel in read_zebin(binary):
        if kernel.name == name:
            spill_bytes = kernel.spill_bytes if spill_bytes is None else spill_bytes
            return {"registers": kernel.registers, "spill_bytes": spill_bytes, "log": log}, binary
    raise BuildError(f"the compiler's output has no kernel named {name}", log=log)


@functools.cache
def _open(family: str, device_id: int | None) -> tuple[Context, device.Gpu]:
    """A context on the GPU with this PCI id, or with None on the simulated GPU."""
    remedy = "Run `xpu-core doctor`" if device_id is not None else 'Set l0.builder to "ocloc"'
    try:
        found = device.list_gpus()
    except loader.ZeError as error:
        raise BuildError(f"Intel's driver did not start for {family}: {error}. {remedy}") from None
    for driver, gpu in found:
        if device_id in (None, gpu.device_id):
            return Context(driver), gpu
    others = ", ".join(gpu.family for _, gpu in found) or "no GPU"
    raise BuildError(f"Intel's driver offers {others} instead of {family}. {remedy}")
