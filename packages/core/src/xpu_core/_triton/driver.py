"""Our implementation of Triton's driver interface, which is the active driver while a runtime is active."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from triton.backends.driver import DriverBase

from xpu_core._model.targets import Target
from xpu_core._triton.backend import gpu_target
from xpu_core._triton.capabilities import describe_arch
from xpu_core._triton.stock import has_intel_utils, intel_driver, intel_utils

GPU_CACHE_FLUSH_BYTES = 256 << 20


class HostEvent:
    """A timing event for the CPU device, where launches are synchronous."""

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
    """The active driver's `utils`."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    def get_device_properties(self, index: object = None) -> dict[str, Any]:
        target = self._driver.current_target()
        return {
            "max_shared_mem": target.local_memory_bytes,
            "multiprocessor_count": target.cores,
            "max_work_group_size": target.max_work_group_size,
            "sub_group_sizes": target.sub_group_sizes,
        }

    def wait(self) -> None:
        self._driver.get_device_interface().synchronize()


class _IntelUtils(_Utils):
    """Defers to Intel's own `utils`, which it compiles on first use, wherever those are available."""

    def __getattr__(self, name: str) -> Any:
        return getattr(intel_utils(), _public(name))

    def get_device_properties(self, index: object = None) -> dict[str, Any]:
        if not has_intel_utils():
            return super().get_device_properties(index)
        index = self._driver.get_current_device() if index is None else index
        return intel_utils().get_device_properties(index)  # type: ignore[no-any-return]


def _public(name: str) -> str:
    """Stops `__getattr__` from starting Intel's driver for private names, which `copy` and others probe for."""
    if name.startswith("_"):
        raise AttributeError(f"xpu-core's driver for Triton has no {name}")
    return name


class Driver(DriverBase):  # type: ignore[misc]
    """Answers Triton's questions about the device, from the target that kernels are tuned for."""

    get_current_stream: Callable[[int], int]
    _benchmark_cache_bytes: int

    def __init__(self, current_index: Callable[[], int], current_target: Callable[[], Target]) -> None:
        self.get_current_device, self.current_target = current_index, current_target
        self.utils = _Utils(self)

    @classmethod
    def is_active(cls) -> bool:
        return True

    def get_current_target(self) -> Any:
        return gpu_target(describe_arch(self.current_target()))

    def map_python_to_cpp_type(self, ty: str) -> str:
        from triton.backends.intel.driver import ty_to_cpp

        return str(ty_to_cpp(ty))

    def get_benchmarker(self) -> Any:
        from triton.testing import do_bench

        return do_bench

    def get_empty_cache_for_benchmark(self) -> Any:
        import torch

        return torch.empty(self._benchmark_cache_bytes, dtype=torch.uint8, device=self.get_active_torch_device())

    def clear_cache(self, cache: Any) -> None:
        cache.zero_()


class HostDriver(Driver):
    """The driver for the CPU device."""

    _benchmark_cache_bytes = 1 << 20
    get_current_stream = staticmethod(lambda index: 0)

    def __init__(
        self, current_index: Callable[[], int], current_target: Callable[[], Target], torch_device: str
    ) -> None:
        super().__init__(current_index, current_target)
        self._torch_device = torch_device

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device(self._torch_device)

    def get_device_interface(self) -> Any:
        return _HostInterface


class IntelGpuDriver(Driver):
    """The driver for an Intel GPU. Attributes that it lacks come from Intel's own Triton driver."""

    _benchmark_cache_bytes = GPU_CACHE_FLUSH_BYTES

    def __init__(self, current_index: Callable[[], int], current_target: Callable[[], Target]) -> None:
        import torch

        super().__init__(current_index, current_target)
        self.utils = _IntelUtils(self)
        raw = getattr(torch._C, "_xpu_getCurrentRawStream", None)
        self.get_current_stream = raw or (lambda index: torch.xpu.current_stream(index).sycl_queue)

    def __getattr__(self, name: str) -> Any:
        return getattr(intel_driver(), _public(name))

    def get_current_target(self) -> Any:
        capability = self.get_device_interface().get_device_capability(self.get_current_device())
        # Libraries read PyTorch's name and ids here.
        return gpu_target(capability | describe_arch(self.current_target()) | {"name": capability["name"]})

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("xpu", self.get_current_device())

    def get_device_interface(self) -> Any:
        import torch

        return torch.xpu
