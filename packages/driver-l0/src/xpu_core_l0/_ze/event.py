"""Events that record the GPU's timestamp."""

from __future__ import annotations

import ctypes

from xpu_core_l0._ze import api, loader
from xpu_core_l0._ze.device import Gpu
from xpu_core_l0._ze.handle import Owned


class TimestampEvent(Owned):
    """An event in a pool of its own."""

    def __init__(self, context: int, gpu: Gpu) -> None:
        self._gpu = gpu
        flags = api.Flag.EVENT_POOL_FLAG_HOST_VISIBLE | api.Flag.EVENT_POOL_FLAG_KERNEL_TIMESTAMP
        description = api.EventPoolDesc(flags=flags, count=1)
        self._pool = loader.create("zeEventPoolCreate", context, description, 1, ctypes.c_void_p(gpu.handle))
        try:
            handle = loader.create("zeEventCreate", self._pool, api.EventDesc(signal=api.Flag.EVENT_SCOPE_FLAG_HOST))
        except loader.ZeError:
            loader.call("zeEventPoolDestroy", self._pool)
            raise
        super().__init__(handle)

    def reset(self) -> None:
        loader.call("zeEventHostReset", self.handle)

    def ticks(self) -> int:
        """The time at which the command that signals this event ended. Raises if it has not ended."""
        result = api.KernelTimestampResult()
        loader.call("zeEventQueryKernelTimestamp", self.handle, result)
        return int(getattr(result, "global").kernelEnd)

    def seconds_since(self, earlier: TimestampEvent) -> float:
        return elapsed_seconds(earlier.ticks(), self.ticks(), self._gpu)

    def _destroy(self, handle: int) -> None:
        loader.call("zeEventDestroy", handle)
        loader.call("zeEventPoolDestroy", self._pool)


def elapsed_seconds(start_ticks: int, end_ticks: int, gpu: Gpu) -> float:
    """Subtracts modulo the counter's width, since it wraps within minutes."""
    return (end_ticks - start_ticks) % (1 << gpu.timestamp_bits) * gpu.timer_tick_ns / 1e9
