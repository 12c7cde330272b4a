"""Recordings on a GPU: PyTorch's CUDA and XPU graphs, which capture all that is submitted to a stream."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from xpu_core._model.errors import LaunchError
from xpu_core._replay.operators import watching_operators

#: Graphs whose capture failed. PyTorch's allocator for pinned memory keeps a pointer to each.
_failed: list[Any] = []


class GraphRecording:
    def __init__(self, step: Callable[[], Any], torch_type: str, graph_class: str, options: Mapping[str, str]) -> None:
        gpu = getattr(torch, torch_type)
        if not hasattr(gpu, graph_class):
            raise LaunchError(f"this PyTorch has no torch.{torch_type}.{graph_class}. Upgrade it to 2.11 or later")
        with watching_operators(torch_type):  # names the usual obstacles, where a failed capture gives only a code
            step()
        gpu.synchronize()
        self._gpu, self._torch_type, self._options = gpu, torch_type, options
        self._new_graph = getattr(gpu, graph_class)
        try:
            with gpu.stream(_capture_stream(gpu, gpu.current_device())):
                self._graph, self.output = self._capture(step)
        except RuntimeError as error:
            raise LaunchError(f"its capture failed: {str(error.__context__ or error).splitlines()[0]}") from error

    def _capture(self, step: Callable[[], Any]) -> tuple[Any, Any]:
        graph, pool = self._new_graph(), self._gpu.graph_pool_handle()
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
        _failed.append(graph)
        for name in ("endAllocateToPool", "releasePool"):
            with contextlib.suppress(AttributeError, RuntimeError):  # later versions do this themselves
                getattr(torch._C, f"_{self._torch_type}_{name}")(self._gpu.current_device(), pool)
        other = self._new_graph()
        other.capture_begin(**self._options)
        torch.zeros(1, device=self._torch_type)
        other.capture_end()  # a capture that ends well puts the generator right

    def replay(self) -> None:
        self._graph.replay()

    def close(self) -> None:
        self.output = None
        self._graph.reset()


@functools.cache
def _capture_stream(gpu: Any, index: int) -> Any:
    """The default stream cannot be captured. One other serves all captures, as libraries keep a workspace for each."""
    return gpu.Stream(index)
