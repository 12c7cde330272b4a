"""Put a call to the monitor before each access to global memory, in the LLVM IR that Triton has optimised.

By then block pointers and descriptors are plain loads and stores, and a mask is a branch. An access is held against
the argument that its pointer was derived from. Whatever uses such a pointer in a way that is not known here is refused.
"""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from xpu_core._triton.ir import monitor
from xpu_core._triton.ir.monitor import Access, Header, Quick, Row
from xpu_core._triton.ir.parser import UnreadableError

_NAME = r'[%@](?:[\w.$-]+|"[^"]*")'
_GLOBAL = r"ptr addrspace\(1\)"
_TYPE = r"<\d+ x [^>]+>|ptr(?: addrspace\(\d\))?|\w+"
_POINTER = rf"{_GLOBAL} (?:[a-z]+(?:\([^)]*\)| \d+)? )*(?P<pointer>{_NAME}|null|undef|poison)"
_INSTRUCTION = re.compile(rf"  (?:(?P<result>{_NAME}) = )?(?:tail |notail )?(?P<opcode>\w+) (?P<rest>.*)")
_ACCESSES = {
    "load": re.compile(rf"(?P<atomic>atomic )?(?:volatile )?(?P<type>{_TYPE}), {_POINTER}"),
    "store": re.compile(rf"(?P<atomic>atomic )?(?:volatile )?(?P<type>{_TYPE}) .*, {_POINTER}"),
    "atomicrmw": re.compile(rf"(?P<atomic>)(?:volatile )?\w+ {_POINTER}, (?P<type>{_TYPE})"),
    "cmpxchg": re.compile(rf"(?P<atomic>)(?:weak )?(?:volatile )?{_POINTER}, (?P<type>{_TYPE})"),
}
_BLOCK_MOVE = re.compile(r"@llvm\.mem(?:set|cpy|move)\.[\w.]+\(.*, (?P<length>i\d+ [^,]+), i1 \w+\)")
_HARMLESS_CALL = re.compile(r"prefetch|printf|assert_fail|@llvm\.(assume|dbg|lifetime)", re.IGNORECASE)
_CASTS = ("bitcast", "addrspacecast", "ptrtoint", "ptrtoaddr", "inttoptr", "freeze", "getelementptr")
_MIXES = ("add", "and", "or", "insertelement", "extractelement", "shufflevector", "insertvalue", "extractvalue")
_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64, "ptr": 64}
#: The origin of a pointer that the kernel has loaded or computed, and of one into a table of the math library.
_ANYWHERE, _CONSTANT = -1, -2


class Site(NamedTuple):
    """An access in the source. `arguments` are those that it may reach; their count stands for any other address."""

    file: str
    line: int
    column: int
    access: int
    arguments: tuple[int, ...]
    smallest_bytes: int


class _Instruction(NamedTuple):
    result: str
    opcode: str
    rest: str


def instrument(llir: str, count: int) -> tuple[str, list[Site]]:
    """The kernel has `count` parameters of its own, and then the monitor's. Sites are numbered from 1."""
    kernels = list(re.finditer(r"^define [^@\n]*spir_kernel [^\n]*\{\n(?P<body>.*?)^\}", llir, re.M | re.S))
    if len(kernels) != 1:
        raise UnreadableError(f"{len(kernels)} kernels in one module")
    head, body = kernels[0][0].partition("\n")[0], kernels[0]["body"]
    kernel = _Kernel(llir, head, body, count)
    declarations = [f"declare spir_func i64 @{name}(i32)" for name in monitor.BUILT_INS if f"@{name}(" not in llir]
    # What LLVM had deduced of the parameters and of memory holds no longer.
    head = re.sub(
        r" (?:readonly|readnone|writeonly|nocapture|(?:captures|initializes)\((?:[^()]|\(.*?\))*\))", "", head
    )
    lines = [re.sub(r" #\d+", "", head), *kernel.instrumented(), "}", monitor.FUNCTIONS, *declarations]
    return llir[: kernels[0].start()] + "\n".join(lines) + llir[kernels[0].end() :], list(kernel.sites.values())


class _Kernel:
    def __init__(self, llir: str, head: str, body: str, count: int) -> None:
        self._lines, self._count = body.splitlines(), count
        self._metadata = dict(re.findall(r"^(!\d+) = (.*)$", llir, re.M))
        self._scope = "".join(re.findall(r"!dbg (!\d+)", head))
        params = re.findall(r"([^%]*)(%[\w.$-]+)[,)]", head)
        self._state = params[count][1]
        self._origins = {name: {index} for index, (kind, name) in enumerate(params) if re.search(_GLOBAL, kind)}
        found = (_INSTRUCTION.fullmatch(line) for line in self._lines)
        self._code = [match and _Instruction(match["result"] or "", match["opcode"], match["rest"]) for match in found]
        self._by_name = {each.result: each for each in self._code if each and each.result}
        self._used = {name for each in self._code if each for name in re.findall(_NAME, each.rest)}
        self._trace_origins()
        self.sites: dict[tuple[str, int, int, int], Site] = {}

    def instrumented(self) -> Iterator[str]:
        has_label = not self._lines[0].startswith(" ")
        yield from self._lines[:has_label]
        sinks = {"load_sink": Header.load_sink.offset, "store_sink": Header.store_sink.offset}
        yield monitor.START.format(dbg=self._debug(""), state=self._state, **sinks)
        for number, (line, each) in enumerate(zip(self._lines, self._code, strict=True)):
            if each is None:
                yield from [line] * (number >= has_label)
            elif each.opcode in _ACCESSES and (access := _ACCESSES[each.opcode].match(each.rest)):
                yield from self._guard_access(f"%xpu.{number}", line, each, access)
            elif each.opcode == "call" and (move := _BLOCK_MOVE.search(line)):
                yield from self._guard_move(f"%xpu.{number}", line, move)
            else:
                self._refuse_unknown_use(each)
                yield from (line, *self._choose_argument(each))

    def _sources(self, each: _Instruction) -> list[str]:
        """The values that a pointer, or an address in an integer, may come from."""
        if each.opcode == "phi":
            return re.findall(rf"\[ (.*?), {_NAME} \]", each.rest)
        if each.opcode == "select":
            return [part.split()[-1] for part in each.rest.split(", ")[1:3]]
        names = re.findall(_NAME, each.rest)
        if each.opcode == "getelementptr":
            base = re.search(rf", (?:<\d+ x )?ptr[^,%@]*({_NAME})", each.rest)
            return [base[1]] if base else []
        return names[:1] if each.opcode in (*_CASTS, "sub") else names if each.opcode in _MIXES else []

    def _trace_origins(self) -> None:
        sources = {name: self._sources(each) for name, each in self._by_name.items()}
        made = [name for name, each in self._by_name.items() if each.opcode == "inttoptr" or _loads_pointer(each)]
        for _ in range(2):
            changed = True
            while changed:
                changed = False
                for name, values in sources.items():
                    origins = self._origins_of(name).union(*map(self._origins_of, values))
                    if origins != self._origins_of(name):
                        self._origins[name], changed = origins, True
            self._origins |= {name: {_ANYWHERE} for name in made if name not in self._origins}

    def _origins_of(self, value: str) -> set[int]:
        return {_CONSTANT} if "@" in value else self._origins.get(value, set())

    def _argument(self, value: str) -> str:
        """An operand that is the number of the value's row in the monitor's table."""
        origins = self._origins_of(value)
        if len(origins) < 2:
            return str(next((origin for origin in origins if 0 <= origin < self._count), self._count))
        each = self._by_name[value]
        if each.opcode in ("phi", "select") and not each.rest.startswith("<"):
            return f"%xpu.argument.{value[1:]}"
        traced = [source for source in self._sources(each) if self._origins_of(source)]
        is_plain = len(traced) == 1 and each.opcode not in ("phi", "select")
        return self._argument(traced[0]) if is_plain else str(self._count)

    def _choose_argument(self, each: _Instruction) -> Iterator[str]:
        """Where a pointer is one of several, its argument's number is chosen in the same way."""
        name = f"%xpu.argument.{each.result[1:]}"
        if each.opcode in ("phi", "select") and self._argument(each.result) == name:
            arguments = [self._argument(source) for source in self._sources(each)]
            if each.opcode == "select":
                yield f"  {name} = select {each.rest.partition(',')[0]}, i64 {arguments[0]}, i64 {arguments[1]}"
            else:
                edges = zip(arguments, re.findall(rf", ({_NAME}) \]", each.rest), strict=True)
                yield f"  {name} = phi i64 " + ", ".join(f"[ {argument}, {block} ]" for argument, block in edges)

    def _is_checked(self, pointer: str) -> bool:
        origins = self._origins_of(pointer)
        return not origins or not origins <= {_CONSTANT, self._count}

    def _guard_access(self, name: str, line: str, each: _Instruction, found: re.Match[str]) -> Iterator[str]:
        pointer, size = found["pointer"], _bytes_of(found["type"])
        if not self._is_checked(pointer):
            yield line
            return
        access = Access.LOAD if each.opcode == "load" else Access.STORE
        address = f"ptrtoint ptr addrspace(1) {pointer} to i64"
        if found["atomic"] is not None:
            access = Access.ACQUIRE if each.result in self._used else Access.ATOMIC
            if half := self._half_of_word(pointer):
                access, address, size = Access.ATOMIC, f"add i64 {half}, 0", 2
        yield f"  {name}.address = {address}"
        yield self._ask(name, line, pointer, str(size), access)
        sink = "%xpu.load_sink" if access == Access.LOAD else "%xpu.store_sink"
        yield f"  {name} = select i1 {name}.allowed, ptr addrspace(1) {pointer}, ptr addrspace(1) {sink}"
        start, end = (len(line) - len(each.rest) + at for at in found.span("pointer"))
        yield line[:start] + name + line[end:]

    def _guard_move(self, name: str, line: str, move: re.Match[str]) -> Iterator[str]:
        """LLVM has made a memset or a memcpy of the kernel's stores. If it is refused, it moves no bytes."""
        kind, length = move["length"].split()
        yield f"  {name}.bytes = {f'add i64 {length}, 0' if kind == 'i64' else f'zext {kind} {length} to i64'}"
        for number, found in enumerate(re.finditer(_POINTER, line)):
            if self._is_checked(found["pointer"]):
                access = Access.STORE if line[: found.start()].endswith("(") else Access.LOAD
                part = f"{name}.{number}"
                yield f"  {part}.address = ptrtoint ptr addrspace(1) {found['pointer']} to i64"
                yield self._ask(part, line, found["pointer"], f"{name}.bytes", access)
                yield f"  {part} = select i1 {part}.allowed, {kind} {length}, {kind} 0"
                length = part
        yield f"{line[: move.start('length')]}{kind} {length}{line[move.end('length') :]}"

    def _half_of_word(self, pointer: str) -> str | None:
        """Triton makes an atomic on 16 bits from one on the word around them. This is the address of the 16."""
        cast = self._by_name.get(pointer)
        rounded = self._by_name.get(self._sources(cast)[0]) if cast and cast.opcode == "inttoptr" else None
        found = re.match(rf"i64 ({_NAME}), -4\b", rounded.rest) if rounded and rounded.opcode == "and" else None
        return found[1] if found else None

    def _ask(self, name: str, line: str, pointer: str, size: str, access: Access) -> str:
        key = (*self._place(line), int(access))
        reached = {origin if 0 <= origin < self._count else self._count for origin in self._origins_of(pointer)}
        if self._argument(pointer) == str(self._count):
            reached.add(self._count)
        known = self.sites.get(key, Site(*key, (), monitor.SINK_BYTES))
        smallest = min(known.smallest_bytes, int(size)) if size.isdecimal() else known.smallest_bytes
        self.sites[key] = Site(*key, tuple(sorted(reached.union(known.arguments))), smallest)
        values = ("%xpu.thread", f"{name}.address", size, self._argument(pointer), list(self.sites).index(key) + 1)
        operands = ", ".join([f"ptr addrspace(1) {self._state}", *(f"i64 {value}" for value in (*values, key[-1]))])
        call = f"@xpu.examine({operands})"
        if size in (sizes := [str(1 << power) for power in range(monitor.QUICK_SIZES)]):
            call = f"@xpu.allows({operands}, i64 {Row.quick.offset + sizes.index(size) * ctypes.sizeof(Quick)})"
        answer = f"  {name}.answer = call spir_func i32 {call}{self._debug(line)}"
        return f"{answer}\n  {name}.allowed = icmp ne i32 {name}.answer, 0"

    def _refuse_unknown_use(self, each: _Instruction) -> None:
        if each.opcode in ("call", *_ACCESSES) and not _HARMLESS_CALL.search(each.rest):
            for found in re.finditer(rf"{_GLOBAL}>? [^,%@]*({_NAME})", each.rest):
                if self._is_checked(found[1]) and not (each.opcode in ("load", "store") and "(3)" in each.rest):
                    raise UnreadableError(f"an access that cannot be checked: {each.opcode} {each.rest[:80]}")

    def _debug(self, line: str) -> str:
        """A call in a function with debug information must have a location."""
        found = re.search(r", !dbg !\d+", line)
        return found[0] if found else f", !dbg !DILocation(line: 0, scope: {self._scope})" * bool(self._scope)

    def _place(self, line: str) -> tuple[str, int, int]:
        def field(node: str, name: str) -> str:
            found = re.search(rf'\b{name}: (?:"([^"]*)"|([^,)]*))', self._metadata.get(node, ""))
            return "".join(found.groups("")) if found else ""

        location = "".join(re.findall(r"!dbg (!\d+)", line))
        file = field(field(location, "scope"), "file")
        escaped = os.path.join(field(file, "directory"), field(file, "filename")).encode()
        path = os.fsdecode(re.sub(rb"\\([0-9A-F]{2})", lambda code: bytes.fromhex(code[1].decode()), escaped))
        return path, int(field(location, "line") or 0), int(field(location, "column") or 0)


def _loads_pointer(each: _Instruction) -> bool:
    return each.opcode == "load" and bool(re.match(rf"(?:<\d+ x )?{_GLOBAL}", each.rest))


def _bytes_of(kind: str) -> int:
    vector = re.fullmatch(r"<(\d+) x (.*)>", kind)
    count, element = (int(vector[1]), vector[2]) if vector else (1, kind)
    size = -(-count * (_BITS.get(element.split()[0]) or int(element[1:])) // 8)
    if size > monitor.SINK_BYTES:
        raise UnreadableError(f"an access of {size} bytes")
    return size
