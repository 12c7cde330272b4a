"""Whether a kernel's result can depend on which thread handles which element, and so on its warps.

Threads of a program are ordered only by barriers. The analysis follows every path through branches and loops, with
the accesses that no barrier has yet ordered. What it does not understand counts as a hazard.
"""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from xpu_core._triton.ir.addresses import ANYWHERE, Affine, Symbol, Value, may_overlap
from xpu_core._triton.ir.parser import Block, Operation, UnreadableError, parse

_THREAD_BOUND = {
    "tt.elementwise_inline_asm": "it has inline assembly",
    "tt.atomic_cas": "it synchronises with compare-and-swap",
    "tt.print": "it prints from each thread",
    "gpu.thread_id": "it reads thread ids",
    "tt.call": "it calls a function that is not inlined",
}
_UNREPEATABLE = {
    "tt.int_to_ptr": "it follows pointers that are stored in memory",
    "tt.elementwise_inline_asm": "it has inline assembly",
    "tt.print": "it prints",
}
_IMPURE = "it calls an external function with side effects"
_ACCESSES = {
    **dict.fromkeys(("tt.load", "tt.descriptor_load", "tt.descriptor_gather"), "load"),
    **dict.fromkeys(("tt.store", "tt.descriptor_store", "tt.descriptor_scatter"), "store"),
    **dict.fromkeys(("tt.atomic_rmw", "tt.descriptor_reduce"), "atomic"),
}
_BARRIERS = ("gpu.barrier", "ttg.barrier", "ttg.local_barrier")
_ENDS = ("scf.yield", "scf.condition", "tt.return", "tt.reduce.return", "tt.scan.return", "tt.map_elementwise.return")
#: These keep the set of their operand's elements.
_SAME_ELEMENTS = {"arith.extsi", *(f"tt.{name}" for name in "splat broadcast expand_dims reshape trans".split())}  # noqa: SIM905
_WITHOUT_EFFECTS = _SAME_ELEMENTS | {
    f"tt.{name}"
    for name in """
        addptr advance assert bitcast cat clampf dot dot_scaled extern_elementwise fp_to_fp gather get_num_programs
        get_program_id histogram int_to_ptr join make_range make_tensor_descriptor make_tensor_ptr map_elementwise
        mulhiui precise_divf precise_sqrt ptr_to_int reduce scan split unsplat
    """.split()  # noqa: SIM905
}
_DIALECTS_WITHOUT_EFFECTS = ("arith.", "math.", "ub.poison", "llvm.intr.assume")
_INTEGER = re.compile(r" (?:dense<)?(-?\d+)>? : (?:tensor<[\dx]+)?i\d+")


class _Access(NamedTuple):
    """One that no barrier has ordered yet."""

    operation: Operation
    back_edges: frozenset[Symbol] = frozenset()


_Pending = frozenset[_Access]


class _HazardError(Exception):
    """Ends the analysis with its reason."""


def why_unrepeatable(ttir: str) -> str | None:
    try:
        return _first_reason(parse(ttir), _UNREPEATABLE)
    except UnreadableError as error:
        return _not_understood(error)


def why_warp_bound(ttir: str, num_warps: int) -> str | None:
    """Why the result of an inlined kernel could change with its warps, beyond the rounding of sums."""
    try:
        module = parse(ttir)
        if reason := _first_reason(module, _THREAD_BOUND):
            return reason
        for function in module.regions[0][0].operations:
            if function.name != "tt.func" or not function.regions:
                raise UnreadableError(f"the operation {function.name}")
            _Order(_Values(function), num_warps).region(function.regions[0], frozenset())
    except _HazardError as hazard:
        return str(hazard)
    except UnreadableError as error:
        return _not_understood(error)
    except LookupError:
        return _not_understood("an operation that lacks an operand, a region or an attribute")
    return None


def _not_understood(what: object) -> str:
    return f"its IR has {what}, which xpu-core does not understand"


def _first_reason(module: Operation, reasons: dict[str, str]) -> str | None:
    found = (_IMPURE if "pure = false" in each.text else reasons.get(each.name) for each in module.walk())
    return next(filter(None, found), None)


class _Values:
    """Follows values through a function, to learn the address of each access."""

    def __init__(self, function: Operation) -> None:
        self.addresses: dict[Operation, Value] = {}
        self.counters: dict[Operation, Symbol] = {}
        self._scope: ChainMap[str, Value] = ChainMap()
        self._loops: frozenset[Symbol] = frozenset()
        self._symbols: dict[tuple[object, ...], Symbol] = {}
        entry = function.regions[0][0]
        arguments = [
            Value(frozenset([name] * ("!tt." in kind)), None if "tensor" in kind else Affine({Symbol(): 1}))
            for name, kind in entry.arguments.items()
        ]
        self._region(function.regions[0], arguments)

    def _region(self, region: Sequence[Block], arguments: Sequence[Value]) -> list[Value]:
        """The operands of its last operation."""
        if len(arguments) != len(region[0].arguments):
            raise UnreadableError("a region whose arguments do not match")
        self._scope = self._scope.new_child(dict(zip(region[0].arguments, arguments, strict=True)))
        last: list[Value] = []
        for block in region:
            for name, kind in block.arguments.items() if block is not region[0] else ():
                self._scope[name] = Value(frozenset([ANYWHERE] * ("!tt." in kind)), None, self._loops)
            for operation in block.operations:
                # Blocks need not be printed in the order in which they run, so a name may still be unknown.
                unknown = Value(frozenset([ANYWHERE]), None, self._loops)
                last = [self._scope.get(name, unknown) for name in operation.operands]
                results = self._operation(operation, last)
                if len(results) != len(operation.results):
                    raise UnreadableError(f"a {operation.name} whose results do not match")
                self._scope.update(zip(operation.results, results, strict=True))
        self._scope = self._scope.parents
        return last if region[-1].operations and region[-1].operations[-1].name in _ENDS else []

    def _operation(self, operation: Operation, operands: list[Value]) -> list[Value]:
        name = operation.name
        if name in ("scf.for", "scf.while"):
            return self._loop(operation, operands)
        if name == "scf.if":
            arms = [self._region(region, []) for region in operation.regions]
            return [self._joined([*each, operands[0]], keep_buffers=each) for each in zip(*arms, strict=False)]
        if name in _ACCESSES:
            address = operands[0]
            self.addresses[operation] = address if address.buffers else Value(frozenset([ANYWHERE]))
            loaded = frozenset([ANYWHERE] * ("ptr<!tt.ptr" in operation.text))
            return [Value(loaded, self._scalar(operation, self._loops), self._loops) for _ in operation.results]
        if name in (*_BARRIERS, *_ENDS, "cf.br", "cf.cond_br"):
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
        """A symbol for the result, if that is one number or address."""
        if "tensor" in operation.text:
            return None
        return Affine({self._symbols.setdefault((operation, loops), Symbol(loops)): 1})

    def _joined(self, values: Iterable[Value], keep_buffers: Iterable[Value] | None = None) -> Value:
        values = list(values)
        buffers = frozenset().union(*(value.buffers for value in (values if keep_buffers is None else keep_buffers)))
        return Value(buffers, None, frozenset().union(*(value.loops for value in values)))

    def _loop(self, operation: Operation, operands: list[Value]) -> list[Value]:
        counter, outer = self.counters.setdefault(operation, Symbol(self._loops)), self._loops
        self._loops = inside = outer | {counter}
        is_for = operation.name == "scf.for"
        initial = operands[3:] if is_for else operands
        index = []
        if is_for:
            start, step = operands[0].offset, operands[2].offset
            regular = start and step and step.constant and start + Affine({counter: step.constant})
            index = [Value(frozenset(), regular or Affine({Symbol(inside): 1}), inside)]

        def turn(carried: list[Value]) -> tuple[list[Value], list[Value]]:
            """What the next turn starts with, and what the loop gives if it ends."""
            ends = self._region(operation.regions[0], index + carried)
            following = ends if is_for else self._region(operation.regions[1], ends[1:])
            if len(following) != len(carried):
                raise UnreadableError("a loop whose carried values do not match")
            return following, carried if is_for else ends[1:]

        # A first turn on symbols shows which carried values move by a constant. Further ones spread the buffers.
        marks = [Affine({Symbol(inside): 1}) for _ in initial]
        following, _ = turn([Value(each.buffers, mark, inside) for each, mark in zip(initial, marks, strict=True)])
        carried = []
        for first, mark, second in zip(initial, marks, following, strict=True):
            stride = second.offset and (second.offset - mark).constant
            moving = first.offset + Affine({counter: 1}) * stride if first.offset and isinstance(stride, int) else None
            carried.append(Value(first.buffers, moving, inside))
        while True:
            following, results = turn(carried)
            spread = [Value(a.buffers | b.buffers, a.offset, inside) for a, b in zip(carried, following, strict=True)]
            if spread == carried:
                break
            carried = spread
        self._loops = outer
        return [Value(result.buffers, None, outer) for result in results]


class _Order:
    """Walks every path, and raises `_HazardError` where two accesses could meet with no barrier between."""

    def __init__(self, values: _Values, num_warps: int) -> None:
        self._values, self._one_warp = values, num_warps == 1

    def region(self, region: Sequence[Block], pending: _Pending) -> _Pending:
        if len(region) == 1:
            return self._block(region[0], pending)
        by_label = {block.label: block for block in region}

        def successors(block: Block) -> list[Block]:
            labels = re.findall(r"\^\w+", block.operations[-1].text) if block.operations else []
            if not by_label.keys() >= set(labels):
                raise UnreadableError("a branch to no block")
            return [by_label[label] for label in labels]

        entering: dict[Block, _Pending] = {region[0]: pending}
        leaving: _Pending = frozenset()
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

    def _block(self, block: Block, pending: _Pending) -> _Pending:
        for operation in block.operations:
            if operation.name in _BARRIERS:
                pending = frozenset()
            elif operation.name in _ACCESSES:
                for earlier in pending:
                    self._check(earlier, operation)
                pending |= {_Access(operation)}
            elif operation in self._values.counters:
                pending = self._loop(operation, pending)
            elif operation.regions:
                arms = [self.region(region, pending) for region in operation.regions]
                has_else = operation.name == "scf.if" and len(arms) == 2
                pending = frozenset().union(*arms, () if has_else else pending)
        return pending

    def _loop(self, operation: Operation, pending: _Pending) -> _Pending:
        counter = self._values.counters[operation]
        while True:
            after = pending
            for region in operation.regions:
                ended = after  # a `while` ends after its condition, and a `for` may take no turn at all
                after = self.region(region, after)
            carried = {_Access(each.operation, each.back_edges | {counter}) for each in after - pending}
            if carried <= pending:
                return ended
            pending |= carried

    def _check(self, earlier: _Access, operation: Operation) -> None:
        first, second = _ACCESSES[earlier.operation.name], _ACCESSES[operation.name]
        addresses = self._values.addresses[earlier.operation], self._values.addresses[operation]
        if first == second == "store":
            is_same_thread = earlier.operation.operands[0] == operation.operands[0] and addresses[0] == addresses[1]
            if self._one_warp and not is_same_thread and may_overlap(*addresses, earlier.back_edges):
                raise _HazardError("it writes twice to one buffer, which is safe in one warp only")
        elif first != second and may_overlap(*addresses, earlier.back_edges or None):
            if first != "load":
                raise _HazardError("it reads back memory that it wrote, with no barrier between")
            if self._one_warp:  # one warp runs in step, and several do not
                raise _HazardError("it overwrites its input, which is safe in one warp only")
