"""The hooks of the CPU device."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.metadata
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from xpu_core import (
    Build,
    BuildError,
    Check,
    CheckedKernel,
    Config,
    Device,
    Launcher,
    NativeCode,
    Program,
    Runtime,
    Target,
    Unavailable,
    Workers,
    hookimpl,
)
from xpu_core_cpu import _emulation
from xpu_core_cpu._launcher import CpuLauncher
from xpu_core_cpu._opencl import INSTALL, find_library

_DRIVER = "cpu"
_BUILD = "xpu_core_cpu._worker:build"
#: This optimisation of the runtime's crashes on some kernels with many barriers under branches, as of 2026.2.
_FRAGILE_PASS = "sycl-kernel-reduce-cross-barrier-values"
_WITHOUT_FRAGILE_PASS = {"CL_CONFIG_LLVM_OPTIONS": "-sycl-barrier-copy-instruction-threshold=0"}


def _processor() -> dict[str, str]:
    fields: dict[str, str] = {}
    with open("/proc/cpuinfo") as lines:
        for line in iter(lambda: lines.readline().strip(), ""):  # the first processor ends with an empty line
            name, _, value = line.partition(":")
            fields[name.strip()] = value.strip()
    return fields


def _compiler_identity(library: Path, processor: dict[str, str]) -> str:
    """Binaries are made for this processor's instructions, by this runtime with these settings."""
    settings = sorted(item for item in os.environ.items() if item[0].startswith("CL_CONFIG_"))
    facts = repr([library.stat().st_size, processor.get("model name"), processor.get("flags"), settings]).encode()
    return hashlib.sha256(facts).hexdigest()[:16]


@hookimpl
def xpu_devices(config: Config) -> list[Device | Unavailable]:
    library = find_library()
    if library is None:
        return [Unavailable("CPU device", "Intel's OpenCL CPU runtime is not installed", INSTALL)]
    processor, cores = _processor(), len(os.sched_getaffinity(0))
    version = f"OpenCL CPU runtime {importlib.metadata.version('intel-opencl-rt')}"
    target = Target(
        name="cpu",
        kind="cpu",
        cores=cores,
        threads_by_registers=((128, 8),),
        max_work_group_size=8192,
        local_memory_bytes=256 * 1024,
        compiler=f"{version} {_compiler_identity(library, processor)}",
        compiler_version=version,
    )
    description = processor.get("model name", "CPU")
    device = Device(driver=_DRIVER, description=description, torch_type="cpu", target=target, compute_units=cores)
    return [_emulation.offered(device, config)]


@hookimpl
def xpu_checks() -> dict[str, Check]:
    return dict.fromkeys(("bounds", "uninit", "races", "reference"), Check(_under_the_monitor))


def _under_the_monitor(launcher: Launcher, kernel: CheckedKernel) -> Callable[..., None]:
    from xpu_core_cpu._checks.launcher import CheckedLauncher

    return CheckedLauncher(launcher, kernel)


@hookimpl(tryfirst=True)  # other plugins may import libraries that look for their device
@contextlib.contextmanager
def xpu_activate(runtime: Runtime) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if runtime.device.emulates:
            undo.enter_context(_emulation.emulating(runtime))
        if "uninit" in runtime.config.check:
            from xpu_core_cpu._checks.uninit import junk_in_new_tensors

            undo.enter_context(junk_in_new_tensors())
        yield


@hookimpl
def xpu_compile(program: Program, target: Target, workers: Workers) -> NativeCode | None:
    if target.kind != "cpu":
        return None
    request = {
        "name": program.name,
        "flags": program.build_flags,
        "num_warps": program.num_warps,
        "lanes": program.sub_group_size,
    }
    try:
        reply = workers.run(_BUILD, request, program.spirv)
    except BuildError as error:
        if not (error.crashed and _FRAGILE_PASS in error.log):
            raise
        reply = workers.run(_BUILD, request, program.spirv, env=_WITHOUT_FRAGILE_PASS)
    return NativeCode(binary=reply.data, registers=0, spill_bytes=0, log=reply.log)


@hookimpl
def xpu_launch(build: Build, device: Device) -> Launcher | None:
    return _emulation.checking_devices(CpuLauncher(build, device), device) if device.driver == _DRIVER else None
