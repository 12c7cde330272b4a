"""The hooks through which core uses this driver."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from xpu_core import Device, NativeCode, Program, Target, Unavailable, Workers, hookimpl
from xpu_core_l0._build import compilers
from xpu_core_l0._settings import SECTION, Settings

if TYPE_CHECKING:
    from xpu_core import Config


@hookimpl
def xpu_config_sections() -> Mapping[str, type[Settings]]:
    return {SECTION: Settings}


@hookimpl
def xpu_devices() -> Sequence[Device | Unavailable]:
    return [Unavailable("Intel GPU", "PyTorch sees none", "Install Intel's GPU driver and PyTorch's xpu build")]


@hookimpl
def xpu_target(target: Target, config: Config) -> Target | Unavailable | None:
    return compilers.for_absent_gpu(target, config.section(SECTION, Settings)) if target.kind == "intel" else None


@hookimpl
def xpu_compile(program: Program, target: Target, mode: str, config: Config, workers: Workers) -> NativeCode | None:
    return compilers.build(program, target, mode, config.section(SECTION, Settings), workers)
