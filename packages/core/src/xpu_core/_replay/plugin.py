"""The hook `xpu_record` for the built-in devices. PyTorch is imported only when something is recorded."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from xpu_core._model.types import Recording
from xpu_core._plugins.hookspecs import hookimpl

#: The class in `torch.cuda` or `torch.xpu` that captures a stream, and what its `capture_begin` is given.
_GRAPHS: dict[str, tuple[str, dict[str, str]]] = {
    "cuda": ("CUDAGraph", {"capture_error_mode": "thread_local"}),
    "xpu": ("XPUGraph", {}),
}


@hookimpl
def xpu_record(step: Callable[[], Any], torch_type: str) -> Recording:
    from xpu_core._replay import calls, graphs

    if torch_type in _GRAPHS:
        return graphs.GraphRecording(step, torch_type, *_GRAPHS[torch_type])
    return calls.CallRecording(step)
