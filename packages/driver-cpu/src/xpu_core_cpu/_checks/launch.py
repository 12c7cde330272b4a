"""One launch of a checked build, which may be run several times."""

from __future__ import annotations

import ctypes
import math
import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from xpu_core import CheckError, Kernel
from xpu_core._triton.ir import monitor
from xpu_core._triton.ir.instrument import Site
from xpu_core._triton.ir.monitor import Access, Event, Header, Record, Row
from xpu_core_cpu._checks.operands import Operand, Snapshot

_MAP_NORESERVE = 0x4000
_ANY_ADDRESS = 2**63 - 1
_NEVER_QUICK = Row().quick
_VERBS = {Access.LOAD: "loads", Access.STORE: "stores", Access.ATOMIC: "updates", Access.ACQUIRE: "updates"}

ProgramId = tuple[int, int, int]


@dataclass(frozen=True)
class Instrumented:
    """A loaded build that calls the monitor."""

    kernel: Kernel
    launcher: Callable[..., None]
    sites: Sequence[Site]
    #: File, line and column of each load that has a mask and no `other`.
    bare_loads: Sequence[tuple[str, int, int]]

    def reaching(self, *accesses: Access) -> set[int]:
        """The numbers of the arguments that may be accessed in one of these ways."""
        return {number for site in self.sites if site.access in accesses for number in site.arguments}

    def location(self, file: str, line: int) -> str:
        """LLVM drops the line of an instruction that it has merged from several."""
        return f"{file}:{line}" if line else self.kernel.location


class Finding(NamedTuple):
    event: int
    site: Site
    operand: Operand
    program: ProgramId
    offset: int
    #: The other side of a race.
    rival: tuple[ProgramId, Site] | None = None

    def describe(self) -> str:
        return f"program {self.program} {_VERBS[Access(self.site.access)]} {self.operand.name}[{self.offset}]"


class Launch:
    def __init__(
        self, build: Instrumented, grid: ProgramId, values: Sequence[Any], operands: Sequence[Operand]
    ) -> None:
        self.build, self.grid, self.values, self.operands = build, grid, values, operands

    def reached_by(self, *accesses: Access) -> list[Operand]:
        numbers = self.build.reaching(*accesses)
        return [operand for operand in self.operands if operand.number in numbers]

    @property
    def written(self) -> list[Operand]:
        return self.reached_by(Access.STORE, Access.ATOMIC, Access.ACQUIRE)

    def results(self) -> Snapshot:
        return {operand: operand.memory.copy() for operand in self.written}

    def run(
        self,
        *,
        races: bool = False,
        poison: int = 0,
        poisoned_load: int = -1,
        watched: tuple[Operand, int] | None = None,
        junk_in: Operand | None = None,
    ) -> Finding | None:
        """Run the kernel, and return the event of the first program that has one. `watched` has an offset in bytes."""
        count = len(self.values) + 1
        records_at = ctypes.sizeof(Header) + count * ctypes.sizeof(Row)
        memory, address = _zeros(records_at + math.prod(self.grid) * ctypes.sizeof(Record))
        header, rows = Header.from_address(address), (Row * count).from_address(address + ctypes.sizeof(Header))
        header.poison, header.poisoned_load, header.records = poison, poisoned_load, address + records_at
        rows[:] = [monitor.row_for(_ANY_ADDRESS, ())] * count
        for operand in self.operands:
            rows[operand.number] = monitor.row_for(operand.size_bytes, operand.gaps)
            rows[operand.number].start = operand.start
        shadows = self._add_shadows(rows) if races else []
        if located := junk_in or (watched and watched[0]):
            header.watched_address = located.start + watched[1] if watched else 0
            for operand in self.operands if watched else [located]:
                row = rows[operand.number]
                row.quick, row.cell_shift, row.finds_junk = _NEVER_QUICK, 0, operand is junk_in
        self.build.launcher(*self.grid, 0, *self.values, address)
        del shadows
        if not header.first:
            return None
        record = Record.from_buffer_copy(memory, records_at + ~header.first * ctypes.sizeof(Record))
        return self._finding(~header.first, record)

    def writer_of(self, operand: Operand, byte: int) -> Finding | None:
        """Runs the kernel again, to see which access writes there."""
        finding = self.run(watched=(operand, byte))
        return finding if finding and finding.event == Event.WROTE_WATCHED else None

    def error(self, check: str, finding: Finding, text: str) -> CheckError:
        kernel, location = self.build.kernel.name, self.build.location(finding.site.file, finding.site.line)
        error = CheckError(f"{location}: the {check} check failed in kernel {kernel}: {text}")
        error.check, error.kernel, error.location = check, kernel, location
        error.argument, error.program_id, error.offset = finding.operand.name, finding.program, finding.offset
        return error

    def _add_shadows(self, rows: Any) -> list[mmap.mmap]:
        """Arguments that overlap share their shadow. Memory that the kernel only reads needs none."""
        groups: list[list[Operand]] = []
        for operand in sorted(self.operands, key=lambda operand: operand.start):
            if not groups or operand.start >= _end_of(groups[-1]):
                groups.append([])
            groups[-1].append(operand)
        written, shadows = self.written, []
        for group in groups:
            if any(operand in written for operand in group):
                numbers, start = {operand.number for operand in group}, group[0].start
                cell_bytes = math.gcd(
                    *(site.smallest_bytes for site in self.build.sites if numbers.intersection(site.arguments)),
                    *(operand.tensor.itemsize for operand in group),
                    *(operand.start - start for operand in group),
                )
                shadow, address = _zeros(((_end_of(group) - start) // cell_bytes + 1) * monitor.CELL_BYTES)
                shadows.append(shadow)
                for operand in group:
                    row = rows[operand.number]
                    row.quick, row.cell_shift = _NEVER_QUICK, cell_bytes.bit_length() - 1
                    row.shadow = address + (operand.start - start) // cell_bytes * monitor.CELL_BYTES
        return shadows

    def _finding(self, program: int, record: Record) -> Finding:
        operand = next(operand for operand in self.operands if operand.number == record.argument)
        sites, stamp, rival = self.build.sites, record.other % 2**64, None
        if stamp:
            site = stamp >> monitor.SITE_SHIFT & monitor.SITE_MASK
            rival = self._program_id((stamp >> monitor.PROGRAM_SHIFT) - 1), sites[site - 1]
        offset = operand.offset_of(record.offset)
        return Finding(record.event, sites[record.site - 1], operand, self._program_id(program), offset, rival)

    def _program_id(self, number: int) -> ProgramId:
        x, y, _ = self.grid
        return number % x, number // x % y, number // (x * y)


def _end_of(operands: Sequence[Operand]) -> int:
    return max(operand.start + operand.size_bytes for operand in operands)


def _zeros(size_bytes: int) -> tuple[mmap.mmap, int]:
    """Memory that takes room only where it is touched, and its address."""
    memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    return memory, ctypes.addressof(ctypes.c_char.from_buffer(memory))


def verb(site: Site) -> str:
    return _VERBS[Access(site.access)]
