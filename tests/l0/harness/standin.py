"""A stand-in for `torch.xpu`, whose PyTorch build needs a physical GPU. Its queues and memory are real SYCL's."""

from __future__ import annotations

import contextlib
import ctypes
import os
from types import SimpleNamespace

import torch

from xpu_core_l0._ze import device


class StandInTensor:
    """What Triton and the driver read of a tensor, over device memory from SYCL."""

    is_xpu = True

    def __init__(self, address, nbytes, dtype, index):
        self.nbytes, self.dtype, self.device = nbytes, dtype, torch.device("xpu", index)
        # A built-in method, as a real tensor's is.
        self.data_ptr = address.__int__


class StandInGraph:
    """`torch.xpu.XPUGraph`, over a real SYCL graph."""

    def __init__(self, sycl, current_queue):
        self._sycl, self._queue = sycl, current_queue

    def capture_begin(self, pool):
        self._graph = ctypes.c_void_p(self._sycl.begin_capture(self._queue()))

    def capture_end(self):
        self._sycl.end_capture(self._graph)
        self._executable = ctypes.c_void_p(self._sycl.finalize(self._graph))

    def replay(self):
        self._sycl.submit_graph(self._queue(), self._executable)

    def pool(self):
        return None

    def reset(self):
        self._executable = None


class StandInXpu:
    def __init__(self):
        self._sycl = ctypes.CDLL(os.environ["L0_TEST_QUEUES"])
        for name in ("make_queue", "allocate", "allocate_pinned", "begin_capture", "finalize"):
            getattr(self._sycl, name).restype = ctypes.c_void_p
        self.count = self._sycl.device_count()
        self.index = 0
        self._streams, self._allocations = [], []
        self.current = [self.new_stream(index) for index in range(self.count)]

    def install(self):
        told = capability()
        replacements = {
            "is_available": lambda: self.count > 0,
            "device_count": lambda: self.count,
            "current_device": lambda: self.index,
            "current_stream": lambda device=None: self.current[self.index if device is None else device],
            "synchronize": self.synchronize,
            "is_current_stream_capturing": lambda: False,
            "graph_pool_handle": lambda: None,
            "Stream": self.new_stream,
            "stream": self._on_stream,
            "XPUGraph": lambda: StandInGraph(self._sycl, self._queue),
            "get_device_capability": lambda device=None: dict(told),
            "get_device_properties": lambda device=None: SimpleNamespace(**told),
        }
        vars(torch.xpu).update(replacements)
        return self

    def new_stream(self, index):
        self._streams.append(SimpleNamespace(sycl_queue=self._sycl.make_queue(index), index=index))
        return self._streams[-1]

    @contextlib.contextmanager
    def _on_stream(self, stream):
        before, self.current[self.index] = self.current[self.index], stream
        try:
            yield
        finally:
            self.current[self.index] = before

    def synchronize(self, device=None):
        for stream in self._streams:
            if stream.index == (self.index if device is None else device):
                self._sycl.queue_wait(ctypes.c_void_p(stream.sycl_queue))

    def empty(self, count, dtype=torch.float32):
        nbytes = count * dtype.itemsize
        address = self._sycl.allocate(self._queue(), ctypes.c_size_t(nbytes))
        self._allocations.append((self._queue(), ctypes.c_void_p(address)))
        return StandInTensor(address, nbytes, dtype, self.index)

    def empty_pinned(self, count):
        address = self._sycl.allocate_pinned(self._queue(), ctypes.c_size_t(4 * count))
        self._allocations.append((self._queue(), ctypes.c_void_p(address)))
        return SimpleNamespace(
            data_ptr=address.__int__, dtype=torch.float32, device=torch.device("cpu"), is_pinned=lambda: True
        )

    @contextlib.contextmanager
    def capturing(self):
        """A SYCL graph records the current queue, as under `torch.xpu.graph`."""
        graph = self._sycl.begin_capture(self._queue())
        yield
        self._sycl.end_capture(ctypes.c_void_p(graph))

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


def capability():
    """PyTorch's account of the simulated GPU. Only Triton's own driver and launcher, and libraries, read it."""
    _, gpu = device.list_gpus()[0]
    ip_version = gpu.ip_version or "12.60.7"
    return {
        "name": gpu.name,
        "platform_name": "Level-Zero",
        "vendor": "Intel",
        "version": ip_version,
        "driver_version": gpu.driver_version,
        "device_id": gpu.device_id,
        "architecture": {"pvc": 0x30F000700, "bmg": 0x500400400}.get(gpu.family, 0),
        "gpu_eu_count": gpu.cores * gpu.engines_per_core,
        "gpu_subslice_count": gpu.cores,
        "max_work_group_size": gpu.max_work_group_size,
        "max_num_sub_groups": 64,
        "sub_group_sizes": list(gpu.sub_group_sizes),
        "has_fp64": gpu.has_fp64,
        "has_bfloat16_conversions": True,
        "has_subgroup_matrix_multiply_accumulate": True,
    }
