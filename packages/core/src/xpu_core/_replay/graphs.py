"""Recordings on a GPU: PyTorch's CUDA and XPU graphs, which capture all that is submitted to a stream."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from xpu_core._model.errors import LaunchError

#: A closed recording that has reserved no more than this leaves its memory to the next one.
_MAX_SPARE_BYTES = 64 << 20


class GraphRecording:
    def __init__(self, step: Callable[[], Any], torch_type: str, graph_class: str, options: Mapping[str, str]) -> None:
        self._gpu = gpu = getattr(torch, torch_type)
        if not hasattr(gpu, graph_class):
            raise LaunchError(f"this PyTorch has no torch.{torch_type}.{graph_class}. Upgrade it to 2.11 or later")
        self._torch_type, self._new_graph, self._options = torch_type, getattr(gpu, graph_class), options
        self._shared = _shared_on(gpu, gpu.current_device())
        gpu.synchronize()
        try:
            spare, spare_bytes = self._shared.spares.pop()
        except IndexError:
            spare, spare_bytes = None, 0
        reserved = gpu.memory_reserved()
        try:
            with gpu.stream(self._shared.stream):
                self._graph, self.output = self._capture(step, spare.pool() if spare else gpu.graph_pool_handle())
        except RuntimeError as error:
            raise LaunchError(f"its capture failed: {str(error.__context__ or error).splitlines()[0]}") from error
        self._pool_bytes = spare_bytes + gpu.memory_reserved() - reserved

    def replay(self) -> None:
        self._graph.replay()

    def close(self) -> None:
        """PyTorch keeps a dead graph's pool reserved and unused until `empty_cache`, which is slow."""
        graph, self._graph, self.output = self._graph, None, None
        if self._pool_bytes <= _MAX_SPARE_BYTES:
            self._shared.spares.append((graph, self._pool_bytes))
        else:
            graph.reset()
            self._gpu.empty_cache()

    def _capture(self, step: Callable[[], Any], pool: Any) -> tuple[Any, Any]:
        graph = self._new_graph()
        graph.capture_begin(pool, **self._options)
        try:
            return graph, step()
        finally:
            try:
                graph.capture_end()
            except RuntimeError:
                self._recover(graph, pool)
                raise

    def _recover(self, graph: Any, pool: Any) -> None:
        """When the driver has given up a capture, PyTorch's allocators and generator still take it to be under way."""
        self._shared.failed.append(graph)
        for name in ("endAllocateToPool", "releasePool"):
            with contextlib.suppress(AttributeError, RuntimeError):  # later versions do this themselves
                getattr(torch._C, f"_{self._torch_type}_{name}")(self._gpu.current_device(), pool)
        other = self._new_graph()
        other.capture_begin(**self._options)
        torch.zeros(1, device=self._torch_type)
        other.capture_end()  # a capture that ends well puts the generator right


class _Shared:
    """What the recordings on one GPU have in common."""

    def __init__(self, gpu: Any, index: int) -> None:
        #: The default stream cannot be captured. One other serves all captures, as libraries keep a workspace for each.
        self.stream = gpu.Stream(index)
        #: Graphs of closed recordings, each of which keeps its pool for reuse, with the pool's size in bytes.
        self.spares: list[tuple[Any, int]] = []
        #: Graphs whose capture failed. PyTorch's allocator for pinned memory keeps a pointer to each.
        self.failed: list[Any] = []


_shared_on = functools.cache(_Shared)
