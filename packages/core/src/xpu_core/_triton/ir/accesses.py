"""Abstract interpretation of a function, to find the buffers and the offset that each memory access may touch."""

from __future__ import annotations

import itertools
import re
from collections import ChainMap
from collections.abc import Iterable, Sequence

from xpu_core._triton.ir.addresses import ANYWHERE, Affine, Symbol, Value
from xpu_core._triton.ir.parser import Block, Operation, UnreadableError
from xpu_core._triton.ir.paths import BARRIERS

#: The operations that touch global memory, and how. A function that is not inlined may write anywhere.
ACCESSES = {
    **dict.fromkeys(("tt.load", "tt.descriptor_load", "tt.descriptor_gather"), "load"),
    **dict.fromkeys(("tt.store", "tt.descriptor_store", "tt.descriptor_scatter", "tt.call"), "store"),
    **dict.fromkeys(("tt.atomic_rmw", "tt.atomic_cas", "tt.descriptor_reduce"), "atomic"),
}
_TERMINATORS = (
    "scf.yield",
    "scf.condition",
    "tt.return",
    "tt.reduce.return",
    "tt.scan.return",
    "tt.map_elementwise.return",
)
#: These only rearrange, repeat or widen their operand's elements, so its range of offsets carries over.
_SAME_ELEMENTS = {"arith.extsi", *(f"tt.{name}" for name in "splat broadcast expand_dims reshape trans".split())}  # noqa: SIM905
_WITHOUT_EFFECTS = _SAME_ELEMENTS | {
    f"tt.{name}"
    for name in """
        addptr advance assert bitcast cat clampf dot dot_scaled elementwise_inline_asm extern_elementwise fp_to_fp
        gather get_num_programs get_program_id histogram int_to_ptr join make_range make_tensor_descriptor
        make_tensor_ptr map_elementwise mulhiui precise_divf precise_sqrt ptr_to_int reduce scan split unsplat
    """.split()  # noqa: SIM905
}
_DIALECTS_WITHOUT_EFFECTS = ("arith.", "math.", "ub.poison", "llvm.intr.assume")
_INTEGER = re.compile(r" (?:dense<)?(-?\d+)>? : (?:tensor<[\dx]+)?i\d+")


def _trips(operands: Sequence[Value]) -> int | None:
    """Of an `scf.for`, if its bounds are constants."""
    start, end, step = (each.offset.constant if each.offset else None for each in operands[:3])
    return None if start is None or end is None or not step or start < 0 or step < 0 else len(range(start, end, step))


class Values:
    """Evaluates a function on abstract `Value`s. The result is `addresses`, with an entry for each access."""

    def __init__(self, function: Operation) -> None:
        self.addresses: dict[Operation, Value] = {}
        #: The symbol for each loop's iteration number.
        self.counters: dict[Operation, Symbol] = {}
        #: For each operation, the operations that define its operands. None stands for a block argument.
        self.producers: dict[Operation, list[Operation | None]] = {}
        self.used: set[Operation | None] = set()
        self._definitions: dict[str, Operation | None] = {}
        self._scope: ChainMap[str, Value] = ChainMap()
        self._loops: frozenset[Symbol] = frozenset()
        self._symbols: dict[tuple[object, ...], Symbol] = {}
        entry, is_kernel = function.regions[0][0], function.text.startswith(" public ")
        numbers = itertools.count() if is_kernel else itertools.repeat(ANYWHERE)
        arguments = [
            Value(
                frozenset([next(numbers)] if "!tt." in kind else []),
                None if "tensor" in kind else Affine({Symbol(): 1}),
            )
            for kind in entry.arguments.values()
        ]
        self._region(function.regions[0], arguments)

    def _region(self, region: Sequence[Block], arguments: Sequence[Value]) -> list[Value]:
        """Evaluate a region, and return the values that it yields."""
        if len(arguments) != len(region[0].arguments):
            raise UnreadableError("a region whose arguments do not match")
        self._scope = self._scope.new_child(dict(zip(region[0].arguments, arguments, strict=True)))
        last: list[Value] = []
        for block in region:
            self._definitions |= dict.fromkeys(block.arguments)
            for name, kind in block.arguments.items() if block is not region[0] else ():
                self._scope[name] = Value(frozenset([ANYWHERE] * ("!tt." in kind)), None, self._loops)
            for operation in block.operations:
                # Blocks need not be printed in the order in which they run, so a name may still be unknown.
                unknown = Value(frozenset([ANYWHERE]), None, self._loops)
                last = [self._scope.get(name, unknown) for name in operation.operands]
                self.producers[operation] = [self._definitions.get(name) for name in operation.operands]
                self.used.update(self.producers[operation])
                results = self._operation(operation, last)
                self._definitions |= dict.fromkeys(operation.results, operation)
                if len(results) != len(operation.results):
                    raise UnreadableError(f"a {operation.name} whose results do not match")
                self._scope.update(zip(operation.results, results, strict=True))
        self._scope = self._scope.parents
        return last if region[-1].operations and region[-1].operations[-1].name in _TERMINATORS else []

    def _operation(self, operation: Operation, operands: list[Value]) -> list[Value]:
        name = operation.name
        if name in ("scf.for", "scf.while"):
            return self._loop(operation, operands)
        if name == "scf.if":
            arms = [self._region(region, []) for region in operation.regions]
            return [self._joined([*each, operands[0]], keep_buffers=each) for each in zip(*arms, strict=False)]
        if name == "tt.call":
            self.addresses[operation] = Value(frozenset([ANYWHERE]))
            return [Value(frozenset([ANYWHERE] * ("!tt." in operation.text)), None, self._loops)] * len(
                operation.results
            )
        if name in ACCESSES:
            address = operands[0]
            self.addresses[operation] = address if address.buffers else Value(frozenset([ANYWHERE]))
            loaded = frozenset([ANYWHERE] * ("ptr<!tt.ptr" in operation.text))
            return [Value(loaded, self._scalar(operation, self._loops), self._loops) for _ in operation.results]
        if name in (*BARRIERS, *_TERMINATORS, "cf.br", "cf.cond_br", "tt.print"):
            return []
        if name not in _WITHOUT_EFFECTS and not name.startswith(_DIALECTS_WITHOUT_EFFECTS):
            raise UnreadableError(f"the operation {name}")
        for region in operation.regions:  # how a reduction combines two values
            self._region(region, [Value(loops=self._loops)] * len(region[0].arguments))
        joined = self._joined(operands)
        buffers = frozenset([ANYWHERE]) if name == "tt.int_to_ptr" else joined.buffers
        offset = self._offset(operation, [operand.offset for operand in operands])
        if offset is None and len(operation.results) == 1:
            offset = self._scalar(operation, joined.loops)
        return [Value(buffers if "!tt." in operation.text else frozenset(), offset, joined.loops)] * len(
            operation.results
        )

    def _offset(self, operation: Operation, operands: list[Affine | None]) -> Affine | None:
        known = [operand for operand in operands if operand is not None]
        if len(known) < len(operands):
            return None
        if operation.name == "arith.constant" and (number := _INTEGER.match(operation.text)):
            return Affine({}, int(number[1]), int(number[1]))
        if operation.name == "tt.make_range":
            ends = dict(re.findall(r"(start|end) = (-?\d+)", operation.text))
            return Affine({}, int(ends["start"]), int(ends["end"]) - 1)
        if operation.name in _SAME_ELEMENTS:
            return known[0]
        if operation.name in ("arith.addi", "tt.addptr"):
            return known[0] + known[1]
        if operation.name == "arith.subi":
            return known[0] - known[1]
        if operation.name == "arith.muli":
            products = (a * b.constant for a, b in (known, known[::-1]) if b.constant is not None)
            return next(products, None)
        return None

    def _scalar(self, operation: Operation, loops: frozenset[Symbol]) -> Affine | None:
        """A new symbol for a scalar result. None for a tensor."""
        if "tensor" in operation.text:
            return None
        return Affine({self._symbols.setdefault((operation, loops), Symbol(loops)): 1})

    def _joined(self, values: Iterable[Value], keep_buffers: Iterable[Value] | None = None) -> Value:
        """A value with no known offset that depends on all `values`. It has their buffers, or `keep_buffers`'."""
        values = list(values)
        buffers = frozenset().union(*(value.buffers for value in (values if keep_buffers is None else keep_buffers)))
        return Value(buffers, None, frozenset().union(*(value.loops for value in values)))

    def _loop(self, operation: Operation, operands: list[Value]) -> list[Value]:
        is_for, outer = operation.name == "scf.for", self._loops
        counter = self.counters.setdefault(operation, Symbol(outer, _trips(operands) if is_for else None))
        self._loops = inside = outer | {counter}
        initial = operands[3:] if is_for else operands
        index = []
        if is_for:
            start, step = operands[0].offset, operands[2].offset
            regular = start and step and step.constant and start + Affine({counter: step.constant})
            index = [Value(frozenset(), regular or Affine({Symbol(inside): 1}), inside)]

        def iterate(carried: list[Value]) -> tuple[list[Value], list[Value]]:
            """Evaluate one iteration. Returns the next one's carried values, and the loop's results if it ends here."""
            ends = self._region(operation.regions[0], index + carried)
            following = ends if is_for else self._region(operation.regions[1], ends[1:])
            if len(following) != len(carried):
                raise UnreadableError("a loop whose carried values do not match")
            return following, carried if is_for else ends[1:]

        # One iteration on fresh symbols finds the carried values that advance by a constant stride. Then iterate until
        # the sets of buffers reach a fixed point.
        marks = [Affine({Symbol(inside): 1}) for _ in initial]
        following, _ = iterate([Value(each.buffers, mark, inside) for each, mark in zip(initial, marks, strict=True)])
        carried = []
        for first, mark, second in zip(initial, marks, following, strict=True):
            stride = second.offset and (second.offset - mark).constant
            moving = first.offset + Affine({counter: 1}) * stride if first.offset and isinstance(stride, int) else None
            carried.append(Value(first.buffers, moving, inside))
        while True:
            following, results = iterate(carried)
            spread = [Value(a.buffers | b.buffers, a.offset, inside) for a, b in zip(carried, following, strict=True)]
            if spread == carried:
                break
            carried = spread
        self._loops = outer
        return [Value(result.buffers, None, outer) for result in results]
