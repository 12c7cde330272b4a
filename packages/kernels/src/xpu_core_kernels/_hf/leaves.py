"""Makes a fused op appear as one call in the trace of a decoding step (see `generation/graph.py`).

The trace sees PyTorch's functions by itself, but not the Triton kernels that our ops launch.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

from torch.compiler import is_compiling
from torch.overrides import handle_torch_function


class _Tracing(threading.local):
    is_on = False
    """True while this thread runs a model's code under the trace, and False inside each call that is traced."""


tracing = _Tracing()
LEAVES: set[Callable[..., Any]] = set()
"""They return new tensors, whose layout follows from that of their inputs and from their string arguments."""


@functools.cache
def leaf(function: Callable[..., Any]) -> Callable[..., Any]:
    LEAVES.add(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and tracing.is_on:
            return handle_torch_function(function, (), *args, **kwargs)
        return function(*args, **kwargs)

    return call
