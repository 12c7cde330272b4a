"""Gives each register a place in the warp's register file, and encodes the operations as words.

Lanes run through the code from top to bottom, so a register is needed from its first mention to its last. Loops widen
that span. A place is used again as soon as it is free, which keeps the file small enough for the CPU's cache.
"""

from __future__ import annotations

from array import array
from collections import defaultdict

from xpu_core_cpu._executor.binary import Form
from xpu_core_cpu._executor.state import UNIFORM_BYTES
from xpu_core_cpu._translator.code import Code, Operation
from xpu_core_cpu._translator.fusion import fuse

#: These count even if nothing reads their output further down.
_WITH_EFFECT = frozenset({"move", "load", "atomic", "block_load"})
_BRANCHES = frozenset({"jump", "branch", "repeat"})


def without_dead_operations(code: Code) -> list[Operation]:
    """That includes the stores to a private variable whose loads were all answered from registers."""
    needed: set[int] = set()
    unread = code.variables.difference(
        *(each.inputs[2:] if each.what[0] == "store" else each.inputs for each in code.operations)
    )
    kept = []
    for operation in reversed(code.operations):
        what, _, outputs, inputs = operation
        if what[0] == "store" and inputs[0] in unread:
            continue
        if not outputs or what[0] in _WITH_EFFECT or not needed.isdisjoint(outputs):
            needed.update(inputs)
            kept.append(operation)
    return kept[::-1]


def _spans(code: Code) -> tuple[dict[int, int], dict[int, int], set[int]]:
    """The first and the last operation that needs each register, and the registers whose values outlive a loop."""
    first: dict[int, int] = {}
    last: dict[int, int] = {}
    labels, loops = {}, []
    for at, (what, immediates, outputs, inputs) in enumerate(code.operations):
        for register in outputs:
            first.setdefault(register, at)
            last[register] = at
        for register in inputs:
            last[register] = at
        if what[0] == "label":
            labels[immediates[0]] = at
        elif what[0] == "repeat":
            loops.append((labels[immediates[0]], at))
    escaping = set()
    for top, bottom in loops:  # inner ones come first
        inside = {register for each in code.operations[top:bottom] for register in each.inputs + each.outputs}
        for register in filter(first.__contains__, inside):
            if first[register] < top:
                last[register] = max(last[register], bottom)
            elif last[register] > bottom:
                first[register] = top
                escaping.add(register)
    return first, last, escaping


def _keep_for_lanes_that_left(code: Code, escaping: set[int]) -> None:
    """Most operations write all lanes, which would spoil a value for the lanes that have already left its loop."""
    operations, code.operations = code.operations, []
    for operation in operations:
        if operation.what[0] == "move" or escaping.isdisjoint(operation.outputs):
            code.operations.append(operation)
            continue
        kinds = {each: _kind_of(code, each) for each in operation.outputs if each in escaping}
        drafts = {each: code.register(kind) for each, kind in kinds.items() if not code.is_uniform[each]}
        code.operations.append(operation._replace(outputs=tuple(drafts.get(each, each) for each in operation.outputs)))
        for register, draft in drafts.items():
            code.move(register, draft, kinds[register])


def _kind_of(code: Code, register: int) -> str:
    return "i1" if register in code.booleans else f"i{8 * code.sizes[register] // code.lanes}"


def _allocate(code: Code, fuses: bool) -> tuple[dict[int, int], int]:
    """The offset of each register, and the size of the file."""
    first, last, escaping = _spans(code)
    if escaping:
        _keep_for_lanes_that_left(code, escaping)
    if fuses:
        fuse(code)
    if escaping or fuses:
        first, last, _ = _spans(code)
    offsets = {register: UNIFORM_BYTES * at for at, register in enumerate([*range(code.arguments), *code.known])}
    end = UNIFORM_BYTES * len(offsets)
    # At one operation the outputs are placed before the inputs are freed, so the two never overlap.
    events = sorted([(2 * at, each) for each, at in first.items()] + [(2 * last[each] + 1, each) for each in first])
    free: dict[int, list[int]] = defaultdict(list)
    for moment, register in events:
        size = code.sizes[register]
        if moment & 1:
            free[size].append(offsets[register])
        elif free[size]:
            offsets[register] = free[size].pop()
        else:
            offsets[register] = end + -end % min(size, 64)
            end = offsets[register] + size
    return offsets, end


def encode(code: Code, *, fuses: bool) -> tuple[bytes, list[Form], int]:
    """The words, the forms that they refer to, and the size of the register file."""
    offsets, file_bytes = _allocate(code, fuses)
    letters = ["u" if is_uniform else "v" for is_uniform in code.is_uniform]
    words: list[int] = []
    numbers: dict[tuple[object, ...], int] = {}
    forms: list[Form] = []
    labels, branches = {}, []
    for what, immediates, outputs, inputs in code.operations:
        if what[0] == "label":
            labels[immediates[0]] = len(words)
            continue
        if what[0] in _BRANCHES:
            branches.append((len(words), immediates))
        lanes = 1 if outputs and code.is_uniform[outputs[0]] and what[0] != "fused" else code.lanes
        key = what, lanes, len(outputs), "".join([letters[each] for each in inputs])
        if key not in numbers:
            numbers[key] = len(forms)
            forms.append(Form(what[0], what[1:], lanes, len(immediates), *key[2:]))
        words += 8 * numbers[key], *immediates, *[offsets[each] for each in outputs + inputs]
    for at, targets in branches:
        words[at + 1 : at + 1 + len(targets)] = [4 * (labels[target] - at) for target in targets]
    return array("i", words).tobytes(), forms, file_bytes
