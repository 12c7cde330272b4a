"""Translates a function's blocks, branches and phis. A call is translated in place, as no kernel recurses."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from xpu_core_cpu._translator.code import Code, Registers
from xpu_core_cpu._translator.codes import Decoration, Op, StorageClass
from xpu_core_cpu._translator.layout import lay_out
from xpu_core_cpu._translator.module import Instruction, Module, Type, unsupported

#: Translates one instruction, from the function and the instruction's operands.
Rule = Callable[..., None]
_ENDINGS = frozenset({Op.BRANCH, Op.BRANCH_CONDITIONAL, Op.SWITCH, Op.RETURN, Op.RETURN_VALUE, Op.UNREACHABLE})
_SPARE_ID = 0  # no module uses it
#: Phis are set by the branches that lead to them. The rest are hints, or order what one host thread keeps in order.
_IGNORED = (
    *(Op.PHI, Op.NOP, Op.LOOP_MERGE, Op.SELECTION_MERGE, Op.LOOP_CONTROL_INTEL, Op.ASSUME_TRUE_KHR),
    *(Op.LIFETIME_START, Op.LIFETIME_STOP, Op.MEMORY_BARRIER),
)


def with_result(translate: Callable[..., Registers]) -> Rule:
    """A rule for an instruction that has a result. `translate` gets its type in place of the first two words."""

    def rule(function: Function, kind: int, result: int, *operands: int) -> None:
        function.result = result
        function.types[result] = result_type = function.module.types[kind]
        function.values[result] = translate(function, result_type, *operands)

    return rule


class _Values(dict[int, Registers]):
    """The registers of each id. Those of a constant or a variable are made when it is used."""

    def __init__(self, make: Callable[[int], Registers]) -> None:
        self._make = make

    def __missing__(self, number: int) -> Registers:
        return self._make(number)


class Function:
    def __init__(self, module: Module, code: Code, rules: Mapping[int, Rule], caller: Function | None = None) -> None:
        self.module, self.code, self.rules = module, code, rules
        self.values = _Values(self._global)
        self.types: dict[int, Type] = caller.types if caller else {n: each.type for n, each in module.globals.items()}
        #: The id that the current instruction defines, and its file, line and column.
        self.result = 0
        self.place: tuple[str, int, int] = caller.place if caller else ("", 0, 0)
        #: What this block last stored at the start of a private variable, with its type.
        self.stored: dict[int, tuple[Registers, str]] = {}
        self._offsets: dict[int, int] = caller._offsets if caller else {}
        self._labels: dict[int, int] = defaultdict(code.new_label)
        self._loop_ends: dict[int, int] = defaultdict(code.new_label)
        self._phis: dict[int, list[tuple[int, dict[int, int]]]] = defaultdict(list)

    def one(self, number: int) -> int:
        return self.values[number][0]

    def run(self, number: int, arguments: Sequence[Registers]) -> Registers:
        body, code = self.module.functions[number], self.code
        for (parameter, kind), argument in zip(body.parameters, arguments, strict=True):
            self.values[parameter], self.types[parameter] = argument, kind
        result, exit_ = self._new_registers(body.result), code.new_label()
        endings = {label: _ending(block) for label, block in body.blocks.items()}
        successors = {label: self._successors(body.blocks, *ending) for label, ending in endings.items()}
        for label, block in body.blocks.items():
            self._declare_phis(label, block)
        layout = lay_out(successors)
        for (label, loops), (_, next_loops) in zip(layout, [*layout[1:], (0, ())], strict=True):
            code.place(self._labels[label])
            self._translate(body.blocks[label])
            opcode, operands = endings[label]
            if successors[label]:
                self._branch(label, loops, successors[label], opcode, operands)
            else:
                if opcode == Op.RETURN_VALUE:
                    self._assign(result, self.values[operands[0]], body.result)
                code.emit(("jump",), (exit_,))
            for header in reversed(loops):
                if header not in next_loops:
                    code.place(self._loop_ends[header])
                    code.emit(("repeat",), (self._labels[header],))
        code.place(exit_)
        return result

    def _new_registers(self, kind: Type) -> Registers:
        return tuple(self.code.register(name) for _, name in kind.leaves)

    def _declare_phis(self, label: int, block: Sequence[Instruction]) -> None:
        phi = int(Op.PHI)
        for kind, result, *edges in (operands for opcode, operands in block if opcode == phi):
            self.types[result] = self.module.types[kind]
            self.values[result] = self._new_registers(self.types[result])
            self._phis[label].append((result, dict(zip(edges[1::2], edges[::2], strict=True))))

    def _translate(self, block: Sequence[Instruction]) -> None:
        self.stored.clear()
        rules = self._all_rules
        for opcode, operands in block:
            if (rule := rules.get(opcode)) is None:
                name = "inline assembly" if opcode == Op.ASM_CALL_INTEL else f"SPIR-V's opcode {opcode}"
                raise unsupported(f"{name}, at {self.place[0]}:{self.place[1]}")
            rule(self, *operands)

    @functools.cached_property
    def _all_rules(self) -> dict[int, Rule]:
        ignored: dict[int, Rule] = dict.fromkeys((*_IGNORED, *_ENDINGS), ignore)
        lines: dict[int, Rule] = {Op.LINE: Function._line, Op.NO_LINE: ignore}
        return {int(opcode): rule for opcode, rule in {**ignored, **lines, **self.rules}.items()}

    def _line(self, file: int, line: int, column: int) -> None:
        self.place = self.module.strings[file], line, column

    def _successors(self, blocks: Mapping[int, Any], opcode: int, operands: tuple[int, ...]) -> tuple[int, ...]:
        if opcode == Op.SWITCH:  # a case's value has one word or two, and the selector's type is not known yet
            narrow = operands[1::2]
            return narrow if len(operands) % 2 == 0 and all(each in blocks for each in narrow) else operands[1::3]
        return operands if opcode == Op.BRANCH else operands[1:3] if opcode == Op.BRANCH_CONDITIONAL else ()

    def _branch(
        self, block: int, loops: Sequence[int], successors: Sequence[int], opcode: int, operands: tuple[int, ...]
    ) -> None:
        """Phis further down are set before the branch. A loop's own are set only in the lanes that go round again."""
        code, back_edges = self.code, {}
        for successor in dict.fromkeys(successors):
            if successor in loops:
                back_edges[successor] = code.new_label()
            else:
                self._set_phis(block, successor)
        default, *cases = targets = [back_edges.get(each, self._labels[each]) for each in successors]
        if opcode == Op.BRANCH_CONDITIONAL:
            code.emit(("branch",), tuple(targets), (), self.values[operands[0]])
        else:
            for at, case in enumerate(cases):
                kind, step, otherwise = (
                    self.types[operands[0]].scalar,
                    (len(operands) - 2) // len(cases),
                    code.new_label(),
                )
                words = operands[2 + at * step :][: step - 1]
                value = code.constant(sum(word << 32 * index for index, word in enumerate(words)))
                is_equal = code.pure(("lanewise", "eq", "i1", kind, kind), "i1", (self.one(operands[0]), value))
                code.emit(("branch",), (case, otherwise), (), (is_equal,))
                code.place(otherwise)
            code.emit(("jump",), (default,))
        for header, label in back_edges.items():
            code.place(label)
            self._set_phis(block, header)
            code.emit(("jump",), (self._loop_ends[header],))

    def _set_phis(self, block: int, successor: int) -> None:
        """They change together, so one that another reads is copied first."""
        moves = [
            (target, source, kind)
            for phi, incoming in self._phis[successor]
            for target, source, (_, kind) in zip(
                self.values[phi], self.values[incoming[block]], self.types[phi].leaves, strict=True
            )
            if target != source
        ]
        targets = {target for target, _, _ in moves}
        copies = {source: self.code.compute("copy", kind, source) for _, source, kind in moves if source in targets}
        for target, source, kind in moves:
            self.code.move(target, copies.get(source, source), kind)

    def _assign(self, targets: Registers, sources: Registers, kind: Type) -> None:
        for target, source, (_, name) in zip(targets, sources, kind.leaves, strict=True):
            self.code.move(target, source, name)

    def _global(self, number: int) -> Registers:
        """Only a constant's registers are kept. An address is computed at each use, which any block may be."""
        opcode, kind, operands, type_id = self.module.globals[number]
        if (number, Decoration.BUILT_IN) in self.module.decorations:  # a private copy serves for its address
            pointee = next(key for key, each in self.module.types.items() if each is kind.pointee)
            self.rules[Op.LOAD](self, pointee, _SPARE_ID, number)
            self.rules[Op.VARIABLE](self, type_id, number, StorageClass.FUNCTION, _SPARE_ID)
            return self.values.pop(number)
        if opcode == Op.VARIABLE:
            return (self._address_of(number, kind, *operands),)
        if opcode == Op.SPEC_CONSTANT_OP:
            self.rules[operands[0]](self, type_id, number, *operands[1:])
            return self.values.pop(number)
        data, registers = self.module.bytes_of(number), []
        for (start, name), (end, _) in zip(kind.leaves, [*kind.leaves[1:], (len(data), "")], strict=True):
            bits = int.from_bytes(data[start:end], "little")
            registers.append(self.code.constant(-bits if name == "i1" else bits))
        self.values[number] = tuple(registers)
        return self.values[number]

    def _address_of(self, variable: int, kind: Type, storage: int, initializer: int | None = None) -> int:
        code, size = self.code, kind.pointee.size_bytes if kind.pointee else 0
        if storage == StorageClass.WORKGROUP:
            if variable not in self._offsets:
                code.local_memory(size)
                self._offsets[variable] = code.local_bytes - size
            base = code.field("machine", "local_memory")
        elif initializer is None:
            raise unsupported(f"the variable {self.module.imports.get(variable, variable)}")
        else:
            if variable not in self._offsets:
                self._offsets[variable] = len(code.constant_memory)
                code.constant_memory += self.module.bytes_of(initializer) + bytes(-size % 8)
            code.variables.add(base := code.field("launch", "constants"))
        return code.offset(base, code.constant(self._offsets[variable]), "i64", 1)


def _ending(block: Sequence[Instruction]) -> Instruction:
    return next(instruction for instruction in reversed(block) if instruction[0] in _ENDINGS)


def ignore(function: Function, *operands: int) -> None:
    """For an instruction that changes nothing when a warp runs in step on the CPU."""
