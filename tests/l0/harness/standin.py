"""A stand-in for `torch.xpu`, whose PyTorch build needs a physical GPU. Its queues and memory are real SYCL's."""

from __future__ import annotations

import ctypes
import os
from types import SimpleNamespace

import torch


class StandInTensor:
    """What Triton and the driver read of a tensor, over device memory from SYCL."""

    is_xpu = True

    def __init__(self, address, nbytes, dtype, index):
        self.nbytes, self.dtype, self.device = nbytes, dtype, torch.device("xpu", index)
        # A built-in method, as a real tensor's is.
        self.data_ptr = address.__int__


class StandInXpu:
    def __init__(self):
        self._sycl = ctypes.CDLL(os.environ["L0_TEST_QUEUES"])
        self._sycl.make_queue.restype = self._sycl.allocate.restype = ctypes.c_void_p
        self.count = self._sycl.device_count()
        self.index = 0
        self._streams, self._allocations = [], []
        self.current = [self.new_stream(index) for index in range(self.count)]

    def install(self):
        replacements = {
            "is_available": lambda: self.count > 0,
            "device_count": lambda: self.count,
            "current_device": lambda: self.index,
            "current_stream": lambda device=None: self.current[self.index if device is None else device],
            "synchronize": self.synchronize,
            "get_device_capability": lambda device=None: dict(CAPABILITY),
            "get_device_properties": lambda device=None: SimpleNamespace(**CAPABILITY),
        }
        vars(torch.xpu).update(replacements)
        return self

    def new_stream(self, index):
        self._streams.append(SimpleNamespace(sycl_queue=self._sycl.make_queue(index), index=index))
        return self._streams[-1]

    def synchronize(self, device=None):
        for stream in self._streams:
            if stream.index == (self.index if device is None else device):
                self._sycl.queue_wait(ctypes.c_void_p(stream.sycl_queue))

    def empty(self, count, dtype=torch.float32):
        nbytes = count * dtype.itemsize
        address = self._sycl.allocate(self._queue(), ctypes.c_size_t(nbytes))
        self._allocations.append((self._queue(), ctypes.c_void_p(address)))
        return StandInTensor(address, nbytes, dtype, self.index)

    def copy(self, to, source):
        """Other work on the current queue, as one of PyTorch's operators would be."""
        self._sycl.queue_copy(self._queue(), *map(ctypes.c_void_p, (to.data_ptr(), source.data_ptr(), source.nbytes)))

    def close(self):
        for index in range(self.count):
            self.synchronize(index)
        for queue, address in self._allocations:
            self._sycl.release(queue, address)
        for stream in self._streams:
            self._sycl.free_queue(ctypes.c_void_p(stream.sycl_queue))

    def _queue(self):
        return ctypes.c_void_p(self.current[self.index].sycl_queue)


#: PyTorch's account of the simulated Max-series GPU. Only Triton's own driver and launcher read it.
CAPABILITY = {
    "name": "Intel(R) Data Center GPU Max (simulated)",
    "platform_name": "Level-Zero",
    "vendor": "Intel",
    "version": "12.60.7",
    "driver_version": "1.3.24595",
    "architecture": 0x000000030F000700,
    "gpu_eu_count": 512,
    "gpu_subslice_count": 64,
    "max_work_group_size": 1024,
    "max_num_sub_groups": 64,
    "sub_group_sizes": [16, 32],
    "has_fp64": True,
    "has_bfloat16_conversions": True,
    "has_subgroup_matrix_multiply_accumulate": True,
}
