"""The hooks through which core uses this driver."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from xpu_core import Build, Device, Launcher, NativeCode, Program, Target, Unavailable, Workers, hookimpl
from xpu_core_l0 import _devices
from xpu_core_l0._build import compilers, disassembler
from xpu_core_l0._settings import SECTION, Settings

if TYPE_CHECKING:
    from xpu_core import Config, MachineCode, Profile, Runtime


@hookimpl
def xpu_config_sections() -> Mapping[str, type[Settings]]:
    return {SECTION: Settings}


@hookimpl
def xpu_devices(config: Config, workers: Workers) -> Sequence[Device | Unavailable]:
    return _devices.list_devices(workers, wanted=config.device in ("auto", "gpu"), warns=config.launcher != "triton")


@hookimpl
def xpu_target(target: Target, config: Config, workers: Workers) -> Target | Unavailable | None:
    if target.kind != "intel":
        return None
    return compilers.for_absent_gpu(target, config.section(SECTION, Settings), workers)


@hookimpl
def xpu_activate(runtime: Runtime) -> None:
    config = runtime.config
    # With an empty cache a build is certain, so start its worker now, while Triton's front end runs.
    if runtime.target and not any(files for _, _, files in os.walk(config.cache_dir)):
        workers = Workers(config.workers, config.build_timeout_s)
        compilers.warm(runtime.target, config.section(SECTION, Settings), workers)


@hookimpl
def xpu_compile(program: Program, target: Target, mode: str, config: Config, workers: Workers) -> NativeCode | None:
    return compilers.build(program, target, mode, config.section(SECTION, Settings), workers)


@hookimpl
def xpu_disassemble(binary: bytes, config: Config) -> Mapping[str, str]:
    return disassembler.disassemble(binary, config.section(SECTION, Settings), config.build_timeout_s)


@hookimpl
def xpu_profile(code: MachineCode) -> Profile:
    from xpu_core_l0._profile.profiler import profile

    return profile(code)


@hookimpl
def xpu_launch(build: Build, device: Device) -> Launcher | None:
    if device.driver != _devices.DRIVER:
        return None
    from xpu_core_l0._launcher import GpuLauncher  # imported late: it needs the C extension, which builds do not

    return GpuLauncher(build.program, build.binary, device)
