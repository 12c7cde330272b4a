"""The hooks of the CPU device."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.metadata
import os
from collections.abc import Callable, Iterator

from xpu_core import (
    Build,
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
    describe_target,
    hookimpl,
)
from xpu_core_cpu import _emulation

_DRIVER = "cpu"


def _processor() -> dict[str, str]:
    fields: dict[str, str] = {}
    with open("/proc/cpuinfo") as lines:
        for line in iter(lambda: lines.readline().strip(), ""):  # the first processor ends with an empty line
            name, _, value = line.partition(":")
            fields[name.strip()] = value.strip()
    return fields


def _compiler_identity(processor: dict[str, str]) -> str:
    """Binaries are made for this processor's instructions."""
    return hashlib.sha256(repr([processor.get("model name"), processor.get("flags")]).encode()).hexdigest()[:16]


@hookimpl
def xpu_devices(config: Config) -> list[Device | Unavailable]:
    processor, cores = _processor(), len(os.sched_getaffinity(0))
    if "f16c" not in processor.get("flags", "").split():
        reason = "this processor is not an x86-64 with float16 conversions (F16C)"
        return [Unavailable("CPU device", reason, "Use one from 2013 or later, or let the virtual machine show them")]
    try:
        version = f"llvmlite {importlib.metadata.version('llvmlite')}"
    except importlib.metadata.PackageNotFoundError:
        return [Unavailable("CPU device", "llvmlite is not installed", "Run: pip install llvmlite")]
    target = Target(
        name="cpu",
        kind="cpu",
        cores=cores,
        threads_by_registers=((128, 8),),
        max_work_group_size=8192,
        local_memory_bytes=384 * 1024,
        compiler=f"{version} {_compiler_identity(processor)}",
        compiler_version=version,
    )
    description = processor.get("model name", "CPU")
    device = Device(driver=_DRIVER, description=description, torch_type="cpu", target=target, compute_units=cores)
    return [_emulation.offered(device, config)]


@hookimpl
def xpu_checks() -> dict[str, Check]:
    return dict.fromkeys(("bounds", "uninit", "races", "block_io", "reference"), Check(_under_the_monitor))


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
            from xpu_core_cpu._checks.unwritten import following_new_tensors

            undo.enter_context(following_new_tensors())
        yield


@hookimpl
def xpu_compile(program: Program, target: Target) -> NativeCode | None:
    if target.kind != "cpu":
        return None
    from xpu_core_cpu._translator import translate

    return NativeCode(binary=translate(program).to_bytes(), registers=0, spill_bytes=0)


@hookimpl
def xpu_launch(build: Build, device: Device, config: Config) -> Launcher | None:
    if device.driver != _DRIVER:
        return None
    from xpu_core_cpu._launcher import CpuLauncher

    target = describe_target(config.target.partition(",")[0]) if config.target else device.target
    return _emulation.checking_devices(CpuLauncher(build, device, target.block_io_alignment), device, build.program)
