"""Recordings on a GPU: PyTorch's CUDA and XPU graphs, which capture all that is submitted to a stream."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from xpu_core._model.errors import LaunchError
from xpu_core._replay.operators import watching_operators


class GraphRecording:
    def __init__(self, step: Callable[[], Any], torch_type: str, graph_class: str, options: Mapping[str, str]) -> None:
        gpu = getattr(torch, torch_type)
        if not hasattr(gpu, graph_class):
            raise LaunchError(f"this PyTorch has no torch.{torch_type}.{graph_class}. Upgrade it to 2.11 or later")
        # A capture that fails half-way can leave PyTorch's allocator and generator unusable. So a plain run first
        # looks for what would make it fail.
        with watching_operators(torch_type):
            step()
        self._graph, stream = getattr(gpu, graph_class)(), _capture_stream(gpu, gpu.current_device())
        gpu.synchronize()
        try:
            with gpu.stream(stream):
                self._graph.capture_begin(**options)
                try:
                    self.output = step()
                finally:
                    self._graph.capture_end()
        except RuntimeError as error:
            raise LaunchError(f"its capture failed: {str(error.__context__ or error).splitlines()[0]}") from error

    def replay(self) -> None:
        self._graph.replay()

    def close(self) -> None:
        self.output = None
        self._graph.reset()


@functools.cache
def _capture_stream(gpu: Any, index: int) -> Any:
    """The default stream cannot be captured. One other serves all captures, as libraries keep a workspace for each."""
    return gpu.Stream(index)
