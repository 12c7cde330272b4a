"""GPUs and their tiles, as Level Zero describes them."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator
from dataclasses import dataclass

from xpu_core import describe_target
from xpu_core_l0._ze import api, extensions, loader

_INTEL = 0x8086


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """A whole card or one tile of it."""

    handle: int
    name: str
    device_id: int
    #: Such as `20.1.0`. Empty with a driver that is too old for xpu-core.
    ip_version: str
    register_sizes: tuple[int, ...]
    driver_version: str
    is_tile: bool
    clock_mhz: int
    cores: int
    engines_per_core: int
    threads_per_engine: int
    sub_group_sizes: tuple[int, ...]
    max_work_group_size: int
    max_grid: tuple[int, int, int]
    local_memory_bytes: int
    memory_bytes: int
    has_fp64: bool
    has_16_bit_atomics: bool
    timer_tick_ns: int
    timestamp_bits: int

    @property
    def family(self) -> str:
        """A name such as `pvc`. For a GPU that is newer than core, its IP version."""
        return describe_target(self.ip_version).name

    @property
    def variable_registers(self) -> bool:
        return min(self.register_sizes, default=128) < 128

    def tiles(self) -> list[Gpu]:
        """Empty where the driver offers the card only as a whole."""
        return [describe(handle) for handle in loader.handles("zeDeviceGetSubDevices", self.handle)]

    def compute_queue_group(self) -> int:
        name = "zeDeviceGetCommandQueueGroupProperties"
        groups = loader.query_all(name, self.handle, api.CommandQueueGroupProperties)
        return next(
            n for n, group in enumerate(groups) if group.flags & api.Flag.COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE
        )


@functools.cache
def describe(handle: int) -> Gpu:
    ip = api.DeviceIpVersionExt()
    core = api.DeviceProperties(pNext=ctypes.addressof(ip))
    loader.call("zeDeviceGetProperties", handle, core)
    compute = loader.query("zeDeviceGetComputeProperties", handle, api.DeviceComputeProperties)
    module = loader.query("zeDeviceGetModuleProperties", handle, api.DeviceModuleProperties)
    memories = loader.query_all("zeDeviceGetMemoryProperties", handle, api.DeviceMemoryProperties)
    return Gpu(
        handle=handle,
        name=core.name.decode(errors="replace"),
        device_id=core.deviceId,
        ip_version=f"{ip.ipVersion >> 22}.{ip.ipVersion >> 14 & 0xFF}.{ip.ipVersion & 0x3F}" if ip.ipVersion else "",
        register_sizes=extensions.register_sizes(handle),
        driver_version=_driver_version(core.deviceId),
        clock_mhz=core.coreClockRate,
        is_tile=bool(core.flags & api.Flag.DEVICE_PROPERTY_FLAG_SUBDEVICE),
        cores=core.numSlices * core.numSubslicesPerSlice,
        engines_per_core=core.numEUsPerSubslice,
        threads_per_engine=core.numThreadsPerEU,
        sub_group_sizes=tuple(sorted(compute.subGroupSizes[: compute.numSubGroupSizes])),
        max_work_group_size=compute.maxTotalGroupSize,
        max_grid=(compute.maxGroupCountX, compute.maxGroupCountY, compute.maxGroupCountZ),
        local_memory_bytes=compute.maxSharedLocalMemory,
        memory_bytes=sum(memory.totalSize for memory in memories),
        has_fp64=bool(module.flags & api.Flag.DEVICE_MODULE_FLAG_FP64),
        has_16_bit_atomics=extensions.has_16_bit_atomics(handle),
        timer_tick_ns=core.timerResolution,
        timestamp_bits=core.kernelTimestampValidBits,
    )


def list_gpus() -> list[tuple[int, Gpu]]:
    """A (driver handle, GPU) pair for each Intel GPU that `ZE_AFFINITY_MASK` lets through."""
    return [(driver, describe(handle)) for driver, handle, _ in _intel_gpus()]


def _intel_gpus() -> Iterator[tuple[int, int, int]]:
    """The driver handle, device handle and PCI id of each."""
    loader.call("zeInit", api.Flag.INIT_FLAG_GPU_ONLY)
    for driver in loader.handles("zeDriverGet"):
        for handle in loader.handles("zeDeviceGet", driver):
            properties = loader.query("zeDeviceGetProperties", handle, api.DeviceProperties)
            if properties.type == api.Flag.DEVICE_TYPE_GPU and properties.vendorId == _INTEL:
                yield driver, handle, properties.deviceId


def _driver_version(device_id: int) -> str:
    return next((extensions.driver_version(driver) for driver, _, found in _intel_gpus() if found == device_id), "")
