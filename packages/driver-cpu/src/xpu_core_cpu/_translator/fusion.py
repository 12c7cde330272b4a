"""Joins runs of arithmetic into single operations, for a kernel that has run long enough to be worth LLVM's time.

That saves the jump from each operation to the next, and values that only the run itself reads stay in the CPU's
registers. The results are the same, bit for bit.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from xpu_core_cpu._translator.code import Code, Operation

_FUSABLE = frozenset({"lanewise", "convert", "pack", "unpack", "move", "field", "lane_id", "shuffle_xor", "reduce"})
#: Arithmetic may move up past these, as long as it does not read what they load.
_ACCESSES = frozenset({"load", "store"})
_LONGEST_RUN = 48


def fuse(code: Code) -> None:
    reads = Counter(register for operation in code.operations for register in operation.inputs)
    operations, code.operations = list(_with_arithmetic_together(code.operations)), []
    for is_fusable, group in itertools.groupby(operations, lambda operation: operation.what[0] in _FUSABLE):
        while run := list(itertools.islice(group, _LONGEST_RUN)):
            code.operations += [_fused(code, run, reads)] if is_fusable and len(run) > 1 else run


def _with_arithmetic_together(operations: Sequence[Operation]) -> Iterator[Operation]:
    """Accesses keep their order. They wait for the arithmetic after them, and so does what needs their results."""
    accesses: list[Operation] = []
    dependants: list[Operation] = []
    loaded: set[int] = set()
    derived: set[int] = set()
    for operation in operations:
        name, is_dependant = operation.what[0], not derived.isdisjoint(operation.inputs)
        is_movable = name != "move" and (name in _FUSABLE or (name in _ACCESSES and not is_dependant))
        if not is_movable or len(accesses) + len(dependants) > _LONGEST_RUN:
            yield from accesses + dependants
            accesses, dependants, loaded, derived, is_dependant = [], [], set(), set(), False
        if name in _ACCESSES:
            accesses.append(operation)
            loaded.update(operation.outputs)
        elif is_dependant or not loaded.isdisjoint(operation.inputs):
            dependants.append(operation)
            derived.update(operation.outputs)
        else:
            yield operation


def _fused(code: Code, run: Sequence[Operation], reads: Counter[int]) -> Operation:
    """Each step names its registers by their place among the outputs, the inputs, and then the temporaries."""
    own_reads = Counter(register for step in run for register in step.inputs)
    written = {step.outputs[0]: step.what[0] == "move" for step in run}
    outputs = [register for register, is_phi in written.items() if is_phi or reads[register] > own_reads[register]]
    inputs = [register for register in own_reads if register not in written]
    places = {register: at for at, register in enumerate(dict.fromkeys([*outputs, *inputs, *written]))}
    steps = tuple(
        (step.what, code.is_uniform[step.outputs[0]], *(places[each] for each in step.outputs + step.inputs))
        for step in run
    )
    return Operation(("fused", *steps), (), tuple(outputs), tuple(inputs))
