"""The driver that Triton sees while a runtime is active."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

from triton.backends.driver import DriverBase

from xpu_core._devices import stream_getter, torch_module
from xpu_core._triton.backend import gpu_target
from xpu_core._triton.capabilities import describe_arch
from xpu_core._triton.stock import has_intel_utils, intel_driver, intel_utils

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


class _Utils:
    """The active driver's `utils`. On an Intel GPU these are Intel's own, which are compiled on first use."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def __getattr__(self, name: str) -> Any:
        _require_intel_gpu(self._runtime, name)
        return getattr(intel_utils(), name)

    def get_device_properties(self, index: object = None) -> dict[str, Any]:
        device = self._runtime.device
        if device.torch_type == "xpu" and has_intel_utils():
            return intel_utils().get_device_properties(device.index if index is None else index)  # type: ignore[no-any-return]
        target = self._runtime.target or device.target
        return {
            "max_shared_mem": target.local_memory_bytes,
            "multiprocessor_count": target.cores,
            "max_work_group_size": target.max_work_group_size,
            "sub_group_sizes": target.sub_group_sizes,
        }

    def wait(self) -> None:
        if self._runtime.device.kind != "cpu":
            torch_module(self._runtime.device).synchronize()


def _require_intel_gpu(runtime: Runtime, name: str) -> None:
    if name.startswith("_") or runtime.device.torch_type != "xpu":
        raise AttributeError(f"xpu-core's driver for Triton has no {name} on this device")


class Driver(DriverBase):  # type: ignore[misc]
    """Answers Triton's questions about the device. On an Intel GPU, Intel's driver answers all others."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.utils = _Utils(runtime)
        self.get_current_device = runtime._current_index
        self.get_current_stream = stream_getter(runtime.device)

    def __getattr__(self, name: str) -> Any:
        _require_intel_gpu(self._runtime, name)
        return getattr(intel_driver(), name)

    @classmethod
    def is_active(cls) -> bool:
        return True

    def get_current_target(self) -> Any:
        device = self._runtime.device
        arch = describe_arch(self._runtime.target or device.target)
        if device.torch_type == "xpu":  # libraries read PyTorch's name and ids here
            told = torch_module(device).get_device_capability(device.index)
            arch = told | arch | {"name": told["name"]}
        return gpu_target(arch)

    def get_active_torch_device(self) -> Any:
        import torch

        device = self._runtime.device
        return torch.device("cpu") if device.kind == "cpu" else torch.device(device.torch_type, device.index)

    def get_device_interface(self) -> Any:
        device = self._runtime.device
        return _HostInterface if device.kind == "cpu" else torch_module(device)

    def map_python_to_cpp_type(self, ty: str) -> str:
        from triton.backends.intel.driver import ty_to_cpp

        return str(ty_to_cpp(ty))

    def get_benchmarker(self) -> Any:
        from triton.testing import do_bench

        return do_bench

    def get_empty_cache_for_benchmark(self) -> Any:
        import torch

        size = 1 << 20 if self._runtime.device.kind == "cpu" else GPU_CACHE_FLUSH_BYTES
        return torch.empty(size, dtype=torch.uint8, device=self.get_active_torch_device())

    def clear_cache(self, cache: Any) -> None:
        cache.zero_()
