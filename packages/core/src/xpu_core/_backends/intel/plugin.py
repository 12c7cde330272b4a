"""The built-in plugin `triton`: Intel GPUs through Triton's own driver, where no driver plugin serves them."""

from __future__ import annotations

import dataclasses
import glob
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from xpu_core._model.chips import describe_target
from xpu_core._model.errors import BuildError, LaunchError, MissingComponentError
from xpu_core._model.targets import Target
from xpu_core._model.types import Build, Device, Launcher, NativeCode, Program
from xpu_core._plugins.hookspecs import hookimpl
from xpu_core._triton.capabilities import features_of

if TYPE_CHECKING:
    from xpu_core._config.model import Config

DRIVER = "triton"
#: Without it, kernels for dg2, mtl and arl-h reach a tensor by 32-bit offsets, which wrap at 4 GB.
_64_BIT_FLAG = "-ze-opt-greater-than-4GB-buffer-required"


@hookimpl
def xpu_devices(config: Config) -> Sequence[Device]:
    return _devices() if config.device in ("auto", "gpu") else []  # asking PyTorch would start the GPU


@hookimpl
def xpu_compile(program: Program, target: Target, mode: str) -> NativeCode | None:
    """Triton's driver tells the spills but keeps the native code, so the SPIR-V stands for it."""
    if not target.compiler.startswith(f"{DRIVER} "):
        return None
    from xpu_core._triton import stock

    device = next(device for device in _devices() if device.target == target)
    # The driver does not tell what the compiler's own choice was, so `auto` is decided here, or its registers are 0.
    fitting = [size for size in target.grf_modes[:2] if program.num_warps <= target.max_warps(size, 16)]
    if target.variable_registers:
        fitting[0] = "auto"
    for tried in fitting if mode == "auto" else [mode]:
        try:
            spill_bytes = stock.load(_with_64_bits(program), program.spirv, tried, device).spill_bytes
        except MissingComponentError:
            raise
        except RuntimeError as error:
            raise BuildError(f"Triton's driver could not build it: {error}") from None
        if not spill_bytes:
            break
    return NativeCode(binary=program.spirv, registers=0 if tried == "auto" else int(tried), spill_bytes=spill_bytes)


@hookimpl
def xpu_launch(build: Build, device: Device) -> Launcher | None:
    if device.driver != DRIVER:
        return None
    from xpu_core._triton import stock

    mode = str(build.registers) if str(build.registers) in device.target.grf_modes else "auto"
    try:
        loaded = stock.load(_with_64_bits(build.program), build.binary, mode, device)
    except MissingComponentError:
        raise
    except RuntimeError as error:
        raise LaunchError(f"Triton's driver could not load kernel {build.program.name}: {error}") from None
    return stock.StockLauncher(build.program, loaded, mode)


def _with_64_bits(program: Program) -> Program:
    return dataclasses.replace(program, build_flags=f"{program.build_flags} {_64_BIT_FLAG}".strip())


def _devices() -> list[Device]:
    if "torch" not in sys.modules and not (glob.glob("/dev/dri/renderD*") or glob.glob("/dev/dxg")):
        return []
    try:
        from torch import xpu
    except (ImportError, OSError):
        return []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch warns of a count of zero
        if not xpu.is_available():
            return []
    xpu.current_device()  # starts torch.xpu, which until then only estimates the count
    return [_device(index, xpu.get_device_capability(index)) for index in range(xpu.device_count())]


def _device(index: int, capability: Mapping[str, Any]) -> Device:
    family, cores = describe_target(capability["version"]), capability["gpu_subslice_count"]
    features = dict.fromkeys(family.features, True) | features_of(capability)
    target = dataclasses.replace(
        family,
        cores=cores,
        engines_per_core=capability["gpu_eu_count"] // cores,
        sub_group_sizes=tuple(sorted(capability["sub_group_sizes"])),
        max_work_group_size=capability["max_work_group_size"],
        local_memory_bytes=capability.get("local_mem_size", family.local_memory_bytes),
        has_fp64=capability["has_fp64"],
        features=frozenset(name for name, present in features.items() if present),
        device_id=capability.get("device_id", 0),
        compiler=f"{DRIVER} {capability['driver_version']}",
        compiler_version=capability["driver_version"],
        driver_version=capability["driver_version"],
    )
    description = f"{capability['name']}, through Triton's own driver"
    return Device(
        driver=DRIVER, description=description, torch_type="xpu", index=index, target=target, compute_units=cores
    )
