"""Memory that PyTorch does not own."""

from __future__ import annotations

from typing import Any

from xpu_core import LimitError
from xpu_core_l0 import _devices
from xpu_core_l0._ze import api, loader
from xpu_core_l0._ze.handle import Owned

_ALIGNMENT = 64


class Buffer(Owned):
    """Uninitialised memory that kernels on `xpu:index` take in place of a tensor. Free it with `close()` or `with`.

    `dtype` is the element type that Triton sees. With `host=True` the memory is the CPU's, and the GPU can reach it.
    """

    is_xpu = True

    def __init__(self, size_bytes: int, dtype: Any = None, *, index: int | None = None, host: bool = False) -> None:
        if not 0 < size_bytes < 2**63:
            raise LimitError(f"A buffer cannot have {size_bytes} bytes. Give a size from 1 to that of the GPU's memory")
        self.nbytes, self.dtype = size_bytes, dtype
        self._place = place = _devices.placement(index)
        if host:
            address = loader.create("zeMemAllocHost", place.context, api.HostMemAllocDesc(), size_bytes, _ALIGNMENT)
        else:
            description = api.DeviceMemAllocDesc()
            address = loader.create(
                "zeMemAllocDevice", place.context, description, size_bytes, _ALIGNMENT, place.gpu.handle
            )
        super().__init__(address)

    def data_ptr(self) -> int:
        """The address of the first byte."""
        return self.handle

    def _destroy(self, handle: int) -> None:
        self._place.wait()
        loader.call("zeMemFree", self._place.context, handle)
