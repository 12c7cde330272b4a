"""A dataflow analysis over a function's branches and loops, which tracks the accesses since the last barrier.

All threads of a Triton program take the same control flow, so a barrier is legal before any operation.
"""

from __future__ import annotations

import abc
import re
from collections.abc import Container, Sequence
from typing import NamedTuple

from xpu_core._triton.ir.parser import Block, Operation, UnreadableError

BARRIERS = ("gpu.barrier", "ttg.barrier", "ttg.local_barrier")
_LOOPS = ("scf.for", "scf.while")


class Earlier(NamedTuple):
    """An access that no barrier has ordered yet."""

    operation: Operation
    #: The loops that have begun a new iteration since the access.
    back_edges: frozenset[Operation] = frozenset()


Pending = frozenset[Earlier]


class Paths(abc.ABC):
    """Tracks the operations named in `accesses`. A subclass decides what to do when one follows pending ones."""

    def __init__(self, accesses: Container[str]) -> None:
        self._accesses = accesses

    @abc.abstractmethod
    def meet(self, operation: Operation, accesses: Sequence[Operation], pending: Pending) -> Pending:
        """Called before each access. Returns what is still pending as it starts.

        `accesses` is the operation itself, or for a reduction the accesses in its combine function.
        """

    def enter(self, loop: Operation, accesses: Sequence[Operation], pending: Pending) -> Pending:
        """Like `meet`, but called before a loop. `meet` is then called for each access inside it."""
        return pending

    def walk(self, function: Operation) -> None:
        self._region(function.regions[0], frozenset())

    def _region(self, region: Sequence[Block], pending: Pending) -> Pending:
        if len(region) == 1:
            return self._block(region[0], pending)
        by_label = {block.label: block for block in region}

        def successors(block: Block) -> list[Block]:
            labels = re.findall(r"\^\w+", block.operations[-1].text) if block.operations else []
            if not by_label.keys() >= set(labels):
                raise UnreadableError("a branch to no block")
            return [by_label[label] for label in labels]

        entering: dict[Block, Pending] = {region[0]: pending}
        leaving: Pending = frozenset()
        waiting = list(region)
        while waiting:
            awaited = {each for block in waiting for each in successors(block)}
            block = next((block for block in waiting if block not in awaited), None)
            if block is None:
                raise UnreadableError("a loop made of branches")
            waiting.remove(block)
            after = self._block(block, entering.get(block, frozenset()))
            leaving |= after
            for successor in successors(block):
                entering[successor] = entering.get(successor, frozenset()) | after
        return leaving

    def _block(self, block: Block, pending: Pending) -> Pending:
        for operation in block.operations:
            accesses = [each for each in operation.walk() if each.name in self._accesses]
            if operation.name in BARRIERS:
                pending = frozenset()
            elif operation.name == "scf.if":
                arms = [self._region(region, pending) for region in operation.regions]
                pending = frozenset().union(*arms, () if len(arms) == 2 else pending)
            elif operation.name in _LOOPS:
                pending = self._loop(operation, self.enter(operation, accesses, pending))
            elif accesses:
                pending = self.meet(operation, accesses, pending) | set(map(Earlier, accesses))
        return pending

    def _loop(self, loop: Operation, pending: Pending) -> Pending:
        while True:
            after = pending
            for region in loop.regions:
                ended = after  # a `while` exits after its condition, and a `for` may run zero times
                after = self._region(region, after)
            carried = {Earlier(each.operation, each.back_edges | {loop}) for each in after - pending}
            if carried <= pending:
                return ended
            pending |= carried


class Fences(Paths):
    """Finds the operations that need a barrier in front, so that no two accesses that conflict go unordered."""

    def __init__(self, accesses: Container[str]) -> None:
        super().__init__(accesses)
        self.fenced: set[Operation] = set()

    @abc.abstractmethod
    def conflict(self, earlier: Earlier, later: Operation) -> bool: ...

    def meet(self, operation: Operation, accesses: Sequence[Operation], pending: Pending) -> Pending:
        if operation in self.fenced or any(self.conflict(earlier, later) for later in accesses for earlier in pending):
            self.fenced.add(operation)
            return frozenset()
        return pending

    def enter(self, loop: Operation, accesses: Sequence[Operation], pending: Pending) -> Pending:
        """One barrier before a loop is cheaper than one in each iteration."""
        return self.meet(loop, accesses, pending)
