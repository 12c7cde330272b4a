"""The driver that Triton sees while a runtime is active."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

from triton.backends.driver import DriverBase

from xpu_core._devices import stream_getter, torch_module
from xpu_core._triton.backend import gpu_target
from xpu_core._triton.capabilities import describe_arch

if TYPE_CHECKING:
    from xpu_core._runtime import Runtime

GPU_CACHE_FLUSH_BYTES = 256 << 20


class HostEvent:
    """A timing event for the CPU device, where a launch has ended when it returns."""

    def __init__(self, enable_timing: bool = True) -> None:
        self._seconds = 0.0

    def record(self) -> None:
        self._seconds = time.perf_counter()

    def synchronize(self) -> None:
        """There is nothing to wait for."""

    def elapsed_time(self, end: HostEvent) -> float:
        return (end._seconds - self._seconds) * 1e3


class _HostInterface:
    Event = HostEvent

    @staticmethod
    def synchronize(device: object = None) -> None:
        """There is nothing to wait for."""


class Driver(DriverBase):  # type: ignore[misc]
    """Answers Triton's questions about the device. Kernels are loaded and launched through hooks, not here."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.utils = self
        self.get_current_device = runtime._current_index
        self.get_current_stream = stream_getter(runtime.device)

    def __getattr__(self, name: str) -> Any:
        """Intel's newer launchers reach their own native module through the active driver's `utils`."""
        if name not in ("launch", "build_signature_metadata", "memset") or self._runtime.device.torch_type != "xpu":
            raise AttributeError(f"xpu-core's driver for Triton has no {name}")
        from xpu_core._triton.stock import intel_driver

        return getattr(intel_driver().utils, name)

    @classmethod
    def is_active(cls) -> bool:
        return True

    def get_current_target(self) -> Any:
        return gpu_target(describe_arch(self._runtime.target or self._runtime.device.target))

    def get_active_torch_device(self) -> Any:
        import torch

        device = self._runtime.device
        return torch.device("cpu") if device.kind == "cpu" else torch.device(device.torch_type, device.index)

    def get_device_interface(self) -> Any:
        device = self._runtime.device
        return _HostInterface if device.kind == "cpu" else torch_module(device)

    def get_device_properties(self, index: object = None) -> dict[str, Any]:
        target = self._runtime.target or self._runtime.device.target
        return {
            "max_shared_mem": target.local_memory_bytes,
            "multiprocessor_count": target.cores,
            "max_work_group_size": target.max_work_group_size,
            "sub_group_sizes": target.sub_group_sizes,
        }

    def map_python_to_cpp_type(self, ty: str) -> str:
        from triton.backends.intel.driver import ty_to_cpp

        return str(ty_to_cpp(ty))

    def wait(self) -> None:
        self.get_device_interface().synchronize()

    def get_benchmarker(self) -> Any:
        from triton.testing import do_bench

        return do_bench

    def get_empty_cache_for_benchmark(self) -> Any:
        import torch

        size = 1 << 20 if self._runtime.device.kind == "cpu" else GPU_CACHE_FLUSH_BYTES
        return torch.empty(size, dtype=torch.uint8, device=self.get_active_torch_device())

    def clear_cache(self, cache: Any) -> None:
        cache.zero_()
