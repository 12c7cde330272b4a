"""Attributes each machine instruction to a line of the author's source, and to an operation of the IR."""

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
    #: For a line in an inlined helper, the `file:line` in the kernel that calls it.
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
    """`home` is where the kernel is defined now, which for a cached build may differ from its debug lines."""

    def __init__(self, debug: DebugLines, outline: Outline, home: Place) -> None:
        self._debug, self._outline, self._home = debug, outline, home
        self._places: dict[Frames, Place] = {}
        self._chains: dict[tuple[int, ...], list[Frames]] = defaultdict(list)
        for chain in outline.chains:
            self._chains[_position_key(chain)].append(chain)

    def place(self, instructions: Sequence[Instruction]) -> list[Placed]:
        operations = {
            _position_key(operation.frames): operation for operation in self._outline.operations if operation.frames
        }
        placed = [
            Placed(instruction, self.place_of(frames), operations.get(_position_key(frames)))
            for instruction, frames in zip(instructions, self._debug.frames, strict=True)
        ]
        gathered = {item.operation for item in placed if item.instruction.kind in ("load", "store")}
        self._distribute(placed, "dpas", [op for op in self._outline.operations if op.uses_dpas])
        for kind in ("load", "store"):
            blocks = [op for op in self._outline.operations if op.kind == kind and op not in gathered]
            self._distribute(placed, f"block_{kind}", blocks)
        return placed

    def place_of(self, frames: Frames) -> Place:
        """Triton's own functions, such as `tl.sum`, count at the line that calls them."""
        if frames not in self._places:
            by_ir = {self._outside_triton(chain) for chain in self._chains.get(_position_key(frames), ())}
            self._places[frames] = by_ir.pop() if len(by_ir) == 1 else self._outside_triton(frames)
        return self._places[frames]

    def _outside_triton(self, frames: Frames) -> Place:
        own = [frame for frame in frames if _TRITONS_OWN not in frame.file]
        if not own:
            return self._home
        return Place(self._file(own[0]), own[0].line, f"{self._file(own[-1])}:{own[-1].line}" * (len(own) > 1))

    def _file(self, position: Position) -> str:
        """The current path of a file in the debug lines, assuming that it has moved together with the kernel's."""
        if position.file == self._debug.file:
            return self._home.file
        relative = os.path.relpath(position.file or ".", os.path.dirname(self._debug.file) or ".")
        moved = os.path.normpath(os.path.join(os.path.dirname(self._home.file), relative))
        return moved if os.path.isfile(moved) else position.file

    def _distribute(self, placed: list[Placed], kind: str, operations: Sequence[TensorOp]) -> None:
        """Assign DPAS or 2D block instructions, for which Triton records no position, to the operations that emit them.

        They are divided in order, and in proportion to the operations' sizes.
        """
        for in_loop in (False, True):
            indices = [at for at, (each, *_) in enumerate(placed) if each.kind == kind and each.in_loop == in_loop]
            owners = [operation for operation in operations if operation.in_loop == in_loop] or operations
            ends = list(itertools.accumulate(owner.size for owner in owners))
            for number, at in enumerate(indices if owners else ()):
                owner = owners[bisect.bisect(ends, number * ends[-1] // len(indices))]
                placed[at] = Placed(placed[at].instruction, self.place_of(owner.frames), owner)


def _position_key(frames: Frames) -> tuple[int, ...]:
    """The parts of a position that both the IR and the debug lines record: the innermost and outermost frames."""
    return (frames[0].line, frames[0].column, frames[-1].line) if frames else ()
