"""Compiled graphs. They are compiled for the CPU, so inside one `cpu` may mean either device."""

from __future__ import annotations

import sys
import threading
from types import FrameType

_RUNNERS = ("torch._functorch._aot_autograd", "torch._inductor", "torch.fx.graph_module")
#: Set once compiled code has asked for the host by name. The compiler drops such a move, so from then on a graph's
#: results may be the host's even if they come from the GPU's tensors.
may_move_to_host = threading.Event()


def note_move_to_host() -> bool:
    may_move_to_host.set()
    return True


# As `torch.compiler.assume_constant_result` does: Dynamo calls it while it traces, and puts nothing into the graph.
vars(note_move_to_host)["_dynamo_marked_constant"] = True


def is_in_graph() -> bool:
    """Whether a compiled graph is running in this thread."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(_RUNNERS):
            return True
        frame = frame.f_back
    return False
