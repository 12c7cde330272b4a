"""GPUs and their tiles, as Level Zero describes them."""

from __future__ import annotations

from dataclasses import dataclass

from xpu_core_l0._ze import api, loader

_INTEL = 0x8086
#: Ranges of PCI device ids.
_FAMILIES = (
    ("pvc", 0x0BD0, 0x0BDB),
    ("pvc", 0x0B69, 0x0B6E),
    ("dg2", 0x4F80, 0x4F88),
    ("dg2", 0x5690, 0x56C2),
    ("lnl", 0x6420, 0x64B0),
    ("cri", 0x674C, 0x674C),
    ("mtl", 0x7D40, 0x7DD5),
    ("ptl", 0xB080, 0xB0B0),
    ("bmg", 0xE202, 0xE223),
)


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """A whole card or one tile of it."""

    handle: int
    name: str
    device_id: int
    is_tile: bool
    cores: int
    engines_per_core: int
    threads_per_engine: int
    sub_group_sizes: tuple[int, ...]
    max_work_group_size: int
    max_grid: tuple[int, int, int]
    local_memory_bytes: int
    memory_bytes: int
    has_fp64: bool
    timer_tick_ns: int
    timestamp_bits: int

    @property
    def family(self) -> str:
        """A name such as `pvc`, or the PCI id of a GPU that is not in the table."""
        if not self.device_id and 8 in self.sub_group_sizes:  # a simulated DG2 has no id
            return "dg2"
        known = (name for name, first, last in _FAMILIES if first <= self.device_id <= last)
        return next(known, f"{self.device_id:#06x}")

    def tiles(self) -> list[Gpu]:
        """Empty where the driver offers the card only as a whole."""
        return [describe(handle) for handle in loader.handles("zeDeviceGetSubDevices", self.handle)]

    def compute_queue_group(self) -> int:
        name = "zeDeviceGetCommandQueueGroupProperties"
        groups = loader.query_all(name, self.handle, api.CommandQueueGroupProperties)
        return next(
            n for n, group in enumerate(groups) if group.flags & api.Flag.COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE
        )


def describe(handle: int) -> Gpu:
    core = loader.query("zeDeviceGetProperties", handle, api.DeviceProperties)
    compute = loader.query("zeDeviceGetComputeProperties", handle, api.DeviceComputeProperties)
    module = loader.query("zeDeviceGetModuleProperties", handle, api.DeviceModuleProperties)
    memories = loader.query_all("zeDeviceGetMemoryProperties", handle, api.DeviceMemoryProperties)
    return Gpu(
        handle=handle,
        name=core.name.decode(errors="replace"),
        device_id=core.deviceId,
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
        timer_tick_ns=core.timerResolution,
        timestamp_bits=core.kernelTimestampValidBits,
    )


def list_gpus() -> list[tuple[int, Gpu]]:
    """Each Intel GPU that `ZE_AFFINITY_MASK` lets through, after the handle of its driver."""
    loader.call("zeInit", api.Flag.INIT_FLAG_GPU_ONLY)
    return [
        (driver, describe(handle))
        for driver in loader.handles("zeDriverGet")
        for handle in loader.handles("zeDeviceGet", driver)
        if _is_intel_gpu(handle)
    ]


def _is_intel_gpu(handle: int) -> bool:
    properties = loader.query("zeDeviceGetProperties", handle, api.DeviceProperties)
    return bool(properties.type == api.Flag.DEVICE_TYPE_GPU and properties.vendorId == _INTEL)
