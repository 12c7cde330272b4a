"""One launch under the monitor, which may be run several times."""

from __future__ import annotations

import ctypes
import math
import mmap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy

from xpu_core import CheckedKernel, CheckError
from xpu_core_cpu._checks import monitor
from xpu_core_cpu._checks.monitor import Event, Marks, Settings
from xpu_core_cpu._checks.operands import Array, Operand, Snapshot
from xpu_core_cpu._checks.races import Cell, Synchronisation
from xpu_core_cpu._executor import state
from xpu_core_cpu._executor.binary import Site
from xpu_core_cpu._executor.kernel import Grid
from xpu_core_cpu._executor.operations.watching import Region
from xpu_core_cpu._executor.state import Access, Watch
from xpu_core_cpu._launcher import CpuLauncher

_MAP_NORESERVE = 0x4000
_ANY_ADDRESS = 2**63 - 1
_VERBS = {Access.LOAD: "loads", Access.STORE: "stores", Access.ATOMIC: "updates", Access.ACQUIRE: "updates"}
_OnBlock = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 9)

ProgramId = tuple[int, int, int]
LOCAL_MEMORY = "local memory"


class Rival(NamedTuple):
    """The other side of a race."""

    program: ProgramId
    warp: int
    site: Site


class Finding(NamedTuple):
    """`operand` is None for local memory, whose offsets count bytes."""

    event: int
    site: Site
    operand: Operand | None
    program: ProgramId
    offset: int
    warp: int = 0
    rival: Rival | None = None

    @property
    def element(self) -> str:
        return f"{self.operand.name}[{self.offset}]" if self.operand else f"byte {self.offset} of {LOCAL_MEMORY}"

    def describe(self) -> str:
        return f"program {self.program} {verb(self.site)} {self.element}"


class BlockUse(NamedTuple):
    """A 2D block access. The width and the pitch count bytes, and `x` elements."""

    program: int
    site: int
    origin: int
    base: int
    width: int
    height: int
    pitch: int
    x: int
    is_whole_warp: int


@dataclass
class Launch:
    checked: CheckedKernel
    launcher: CpuLauncher
    grid: Grid
    #: The arguments as they were passed, as bytes, and those of them that are tensors.
    values: Sequence[Any]
    arguments: Sequence[bytes]
    operands: Sequence[Operand]
    #: Of the last run: the suspected races between warps by the site of their load, and the 2D block accesses.
    suspects: dict[int, Finding] = field(default_factory=dict)
    block_uses: list[BlockUse] = field(default_factory=list)

    @property
    def sites(self) -> Sequence[Site]:
        return self.launcher.kernel.binary.sites

    def reached_by(self, *accesses: Access) -> list[Operand]:
        numbers = {number for site in self.sites if site.access in accesses for number in site.regions}
        return [operand for operand in self.operands if operand.number in numbers]

    @property
    def written(self) -> list[Operand]:
        return self.reached_by(Access.STORE, Access.ATOMIC, Access.ACQUIRE)

    def results(self) -> Snapshot:
        return {operand: operand.memory.copy() for operand in self.written}

    def of_build(self, launcher: CpuLauncher, *extra: int) -> Launch:
        """The same launch of another build, which takes some more integers."""
        added = [number.to_bytes(8, "little", signed=True) for number in extra]
        return replace(self, launcher=launcher, arguments=[*self.arguments, *added])

    def run(
        self,
        *,
        races: bool = False,
        reverse_warps: bool = False,
        corrupted_site: int = monitor.NO_SITE,
        blocks: bool = False,
        marked: Mapping[Operand, Array] | None = None,
        marks: Marks = Marks.REPORT_READS,
    ) -> Finding | None:
        """Run the kernel, and return the finding of the first program that has one.

        `marked` has a boolean for each byte of an operand. `monitor.Settings` explains the rest.
        """
        settings, regions = Settings(marks=marks, corrupted_site=corrupted_site), self._regions()
        for operand, flags in (marked or {}).items():
            regions[operand.number].marks = flags.ctypes.data
        suspects, memory = (state.Finding * (len(self.sites) * races))(), _ZeroedMemory()
        if races:
            self._add_shadows(regions, memory)
            settings.programs = memory.take(math.prod(self.grid) * ctypes.sizeof(Synchronisation))
            settings.suspects = ctypes.addressof(suspects)
        self.block_uses = uses = []
        if blocks and any(site.block for site in self.sites):
            on_block = _OnBlock(lambda *fields: uses.append(BlockUse(*fields)))
            settings.on_block = ctypes.cast(on_block, ctypes.c_void_p).value
            settings.seen_blocks = memory.take(8 * monitor.SEEN_BLOCKS)
        watch = Watch(*monitor.monitor_functions(), ctypes.addressof(regions), ctypes.addressof(settings))
        failure = self.launcher.kernel.run(
            self.grid, self.arguments, watch=ctypes.addressof(watch), alone=races, reverse_warps=reverse_warps
        )
        self.suspects = {site: self._finding(found) for site, found in enumerate(suspects) if found.event}
        if failure and not failure.finding:
            raise self.launcher.assert_error(failure)
        return self._finding(failure.finding) if failure and failure.finding else None

    def writer_of(self, operand: Operand, byte: int) -> Finding | None:
        """Runs the kernel again, to see which access writes there."""
        marked = {each: numpy.zeros(each.size_bytes, bool) for each in self.written}
        for each, flags in marked.items():
            if 0 <= (offset := operand.start + byte - each.start) < each.size_bytes:
                flags[offset] = True
        finding = self.run(marked=marked, marks=Marks.REPORT_WRITES)
        return finding if finding and finding.event == Event.TOUCHED_MARK else None

    def location(self, site: Site) -> str:
        return self.checked.location(site.file, site.line)

    def error(self, check: str, finding: Finding, text: str, location: str | None = None) -> CheckError:
        return self.checked.error(
            check,
            text,
            location=location or self.location(finding.site),
            argument=finding.operand.name if finding.operand else LOCAL_MEMORY,
            program_id=finding.program,
            offset=finding.offset,
        )

    def program_id(self, number: int) -> ProgramId:
        x, y, _ = self.grid
        return number % x, number // x % y, number // (x * y)

    def operand_for(self, region: int) -> Operand | None:
        return next((operand for operand in self.operands if operand.number == region), None)

    def _regions(self) -> ctypes.Array[Region]:
        """In the order that `Site.regions` counts. What is not a tensor's may be reached anywhere."""
        local_bytes = self.launcher.kernel.binary.local_bytes
        anywhere = [Region(size_bytes=_ANY_ADDRESS)] * (len(self.arguments) + 1)
        local = Region(size_bytes=local_bytes, is_local=True)
        regions = (Region * (len(anywhere) + 1))(*anywhere, local)
        for operand in self.operands:
            region = regions[operand.number]
            region.start, region.size_bytes = operand.start, operand.size_bytes
            for gap, pitch, used in zip(region.gaps, operand.gaps[::2], operand.gaps[1::2], strict=False):
                gap.pitch, gap.used = pitch, used
        return regions

    def _add_shadows(self, regions: ctypes.Array[Region], memory: _ZeroedMemory) -> None:
        """Arguments that overlap share their shadow. Memory that the kernel only reads needs none."""
        groups: list[list[Operand]] = []
        for operand in sorted(self.operands, key=lambda operand: operand.start):
            if not groups or operand.start >= max(each.start + each.size_bytes for each in groups[-1]):
                groups.append([])
            groups[-1].append(operand)
        written = set(self.written)
        shadowed = [
            {each.number: each.tensor.itemsize for each in group} for group in groups if written.intersection(group)
        ]
        if self.launcher.program.num_warps > 1 and regions[-1].size_bytes:
            shadowed.append({len(regions) - 1: 8})
        for element_bytes in shadowed:
            members = [regions[number] for number in element_bytes]
            start, end = members[0].start, max(region.start + region.size_bytes for region in members)
            cell_bytes = math.gcd(
                *element_bytes.values(),
                *(site.smallest_bytes for site in self.sites if element_bytes.keys() & site.regions),
                *(region.start - start for region in members),
            )
            shadow = memory.take(((end - start) // cell_bytes + 1) * ctypes.sizeof(Cell))
            for region in members:
                region.cell_shift = cell_bytes.bit_length() - 1
                region.shadow = shadow + (region.start - start) // cell_bytes * ctypes.sizeof(Cell)

    def _finding(self, found: state.Finding) -> Finding:
        operand = self.operand_for(found.region)
        offset = operand.offset_of(found.offset) if operand else found.offset
        rival = Rival(self.program_id(found.other_program), found.other_warp, self.sites[found.other_site])
        return Finding(
            found.event, self.sites[found.site], operand, self.program_id(found.program), offset, found.warp, rival
        )


class _ZeroedMemory(list[mmap.mmap]):
    """It takes room only where it is touched, and lasts as long as this list."""

    def take(self, size_bytes: int) -> int:
        self.append(mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE))
        return ctypes.addressof(ctypes.c_char.from_buffer(self[-1]))


def verb(site: Site) -> str:
    return _VERBS[Access(site.access)]
