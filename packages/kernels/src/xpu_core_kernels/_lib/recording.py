"""What one call allocates, launches and tells autograd, noted so that `shortcuts.py` can repeat it."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor


class Launch(NamedTuple):
    function: Callable[..., None]
    """Takes the grid, the tensors and the scalars."""
    grid: tuple[int]
    tensors: tuple[object, ...]
    scalars: tuple[float, ...]


class Node(NamedTuple):
    """An operator's node in the autograd graph."""

    attach: Callable[..., Any]
    """`attach(*inputs, [output])` gives such a node to an output that is already computed."""
    inputs: tuple[Any, ...]
    output: Any
    result: Any
    """The part of the output that the operator returns."""


@dataclass
class Recording:
    allocations: list[Tensor] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    node: Node | None = None


class _ThisThread(threading.local):
    recording: Recording | None = None


this_thread = _ThisThread()
