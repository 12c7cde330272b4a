"""Removes the branches that only cost time. Triton writes one around each masked load and store."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from xpu_core_cpu._translator.code import Code, Operation

#: Operations that may run in lanes that the branch would have kept out, and those that take a predicate instead.
_HARMLESS, _PREDICATED = frozenset({"lanewise", "convert", "pack", "unpack"}), frozenset({"load", "store"})
#: More arithmetic than this is worth skipping when no lane needs it.
_MOST_HARMLESS = 24


def remove_branches(code: Code) -> None:
    operations, code.operations = code.operations, []
    ways_in = Counter(label for each in operations if each.what[0] in ("jump", "branch") for label in each.immediates)
    loop_tops = {each.immediates[0] for each in operations if each.what[0] == "repeat"}
    at = 0
    while at < len(operations):
        operation, name = operations[at], operations[at].what[0]
        at += 1
        if name == "branch" and (end := _end_of_guarded_block(operations, at, ways_in, loop_tops)):
            _predicate(code, operation, operations[at], operations[at + 1 : end])
            ways_in[operations[end].immediates[0]] = 0
            at = end + 1
        elif (
            name == "jump"
            and _is_label(operations[at], *operation.immediates)
            and ways_in[operation.immediates[0]] == 1
        ):
            ways_in[operation.immediates[0]] = 0
        elif name != "label" or ways_in[operation.immediates[0]] or operation.immediates[0] in loop_tops:
            code.operations.append(operation)


def _is_label(operation: Operation, label: int) -> bool:
    return (operation.what, operation.immediates) == (("label",), (label,))


def _end_of_guarded_block(
    operations: Sequence[Operation], start: int, ways_in: Counter[int], loop_tops: set[int]
) -> int | None:
    """Where the block's jump is, if the branch before `start` only skips a short block that ends by joining it."""
    targets, end, harmless = set(operations[start - 1].immediates), start + 1, 0
    if operations[start].what[0] != "label":
        return None
    while (name := operations[end].what[0]) in _HARMLESS or name in _PREDICATED or name == "move":
        end, harmless = end + 1, harmless + (name in _HARMLESS)
    if name != "jump" or harmless > _MOST_HARMLESS:
        return None
    block, join = operations[start].immediates[0], operations[end].immediates[0]
    is_triangle = targets == {block, join} and _is_label(operations[end + 1], join)
    return end if is_triangle and (ways_in[block], ways_in[join]) == (1, 2) and join not in loop_tops else None


def _predicate(code: Code, branch: Operation, label: Operation, block: Sequence[Operation]) -> None:
    """The join's phis were set for the skipping lanes just before the branch. They become selects."""
    phis = {each.outputs[0] for each in block if each.what[0] == "move"}
    skipped, others = {}, []
    while code.operations and (last := code.operations[-1]).what[0] == "move":
        if code.operations.pop().outputs[0] in phis:
            skipped[last.outputs[0]] = last.inputs[0]
        else:
            others.append(last)
    code.operations += reversed(others)
    (condition,) = branch.inputs
    if label.immediates[0] != branch.immediates[0]:
        condition = code.compute("invert", "i1", condition)
    for operation in block:
        what, immediates, outputs, inputs = operation
        if what[0] in _PREDICATED:
            predicate = condition if inputs[2] == code.constant(-1) else code.compute("and", "i1", condition, inputs[2])
            code.emit(what, immediates, outputs, (*inputs[:2], predicate, *inputs[3:]))
        elif what[0] == "move":
            select = "lanewise", "select", what[1], "i1", what[1], what[1]
            code.emit(select, (), outputs, (condition, inputs[0], skipped[outputs[0]]))
        else:
            code.operations.append(operation)
