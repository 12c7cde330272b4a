"""Which line of the author's source each instruction belongs to."""

from __future__ import annotations

import bisect
import itertools
import os
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from xpu_core_l0._profile.debug_lines import DebugLines, Frames, Position
from xpu_core_l0._profile.listing import Instruction
from xpu_core_l0._profile.outline import Outline, TensorOp

_TRITONS_OWN = "/triton/language/"


class Place(NamedTuple):
    file: str
    line: int
    #: `file:line` of the kernel's own line, for a place in a helper.
    caller: str = ""

    @property
    def location(self) -> str:
        return f"{self.file}:{self.line}"


class Placed(NamedTuple):
    instruction: Instruction
    place: Place
    #: The load, store, dot or reduction that it is a part of.
    operation: TensorOp | None


class Attribution:
    """`home` is where the kernel is defined now. A build may have been cached while its file lay elsewhere."""

    def __init__(self, debug: DebugLines, outline: Outline, home: Place) -> None:
        self._debug, self._outline, self._home = debug, outline, home
        self._places: dict[Frames, Place] = {}
        self._chains: dict[tuple[int, ...], list[Frames]] = defaultdict(list)
        for chain in outline.chains:
            self._chains[_ends(chain)].append(chain)

    def place(self, instructions: Sequence[Instruction]) -> list[Placed]:
        operations = {_ends(operation.frames): operation for operation in self._outline.operations if operation.frames}
        placed = [
            Placed(instruction, self.place_of(frames), operations.get(_ends(frames)))
            for instruction, frames in zip(instructions, self._debug.frames, strict=True)
        ]
        gathered = {item.operation for item in placed if item.instruction.kind in ("load", "store")}
        self._share_out(placed, "dpas", [op for op in self._outline.operations if op.uses_dpas])
        for kind in ("load", "store"):
            blocks = [op for op in self._outline.operations if op.kind == kind and op not in gathered]
            self._share_out(placed, f"block_{kind}", blocks)
        return placed

    def place_of(self, frames: Frames) -> Place:
        """Triton's own functions, such as `tl.sum`, count at the line that calls them."""
        if frames not in self._places:
            by_ir = {self._authors(chain) for chain in self._chains.get(_ends(frames), ())}
            self._places[frames] = by_ir.pop() if len(by_ir) == 1 else self._authors(frames)
        return self._places[frames]

    def _authors(self, frames: Frames) -> Place:
        own = [frame for frame in frames if _TRITONS_OWN not in frame.file]
        if not own:
            return self._home
        return Place(self._file(own[0]), own[0].line, f"{self._file(own[-1])}:{own[-1].line}" * (len(own) > 1))

    def _file(self, position: Position) -> str:
        if position.file == self._debug.file:
            return self._home.file
        relative = os.path.relpath(position.file or ".", os.path.dirname(self._debug.file) or ".")
        moved = os.path.normpath(os.path.join(os.path.dirname(self._home.file), relative))
        return moved if os.path.isfile(moved) else position.file

    def _share_out(self, placed: list[Placed], kind: str, operations: Sequence[TensorOp]) -> None:
        """Intel's Triton gives matrix and 2D block instructions no position, so they inherit a neighbour's.

        They go to the operations that can have made them, in order and in proportion to their sizes.
        """
        for in_loop in (False, True):
            indices = [at for at, (each, *_) in enumerate(placed) if each.kind == kind and each.in_loop == in_loop]
            owners = [operation for operation in operations if operation.in_loop == in_loop] or operations
            ends = list(itertools.accumulate(owner.size for owner in owners))
            for number, at in enumerate(indices if owners else ()):
                owner = owners[bisect.bisect(ends, number * ends[-1] // len(indices))]
                placed[at] = Placed(placed[at].instruction, self.place_of(owner.frames), owner)


def _ends(frames: Frames) -> tuple[int, ...]:
    """What the IR's and the machine code's accounts of a position have in common."""
    return (frames[0].line, frames[0].column, frames[-1].line) if frames else ()
