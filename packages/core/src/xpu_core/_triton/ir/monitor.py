"""The code that a checked kernel calls before each access to global memory, and the tables that it works on.

It runs on the CPU device only, where one host thread runs a whole program. So a program's record needs no lock.
"""

from __future__ import annotations

import ctypes
import enum
import functools
from typing import Any

#: What PyTorch's allocator can fill new memory with. It is a NaN as a float32.
JUNK = 0x7FED_BEEF
MAX_GAP_LEVELS = 4
QUICK_SIZES = 6
SINK_BYTES = 256
#: A cell of shadow memory holds four stamps: the last store, the last atomic, and the last two programs that loaded.
CELL_BYTES = 32
#: A stamp is a program's number plus one, then the site of its access, then its count of releases until then.
PROGRAM_SHIFT, SITE_SHIFT, SITE_MASK, RELEASES_MASK = 32, 16, 0xFFFF, 0xFFFF


class Access(enum.IntEnum):
    LOAD = 0
    STORE = 1
    ATOMIC = 2
    #: An atomic whose result is used, as that of a lock or a ticket is.
    ACQUIRE = 3


class Event(enum.IntEnum):
    OUT_OF_BOUNDS = 1
    RACE = 2
    READ_JUNK = 3
    WROTE_WATCHED = 4


def _words(*names: str) -> list[tuple[str, Any]]:
    return [(name, ctypes.c_int64) for name in names]


class Header(ctypes.Structure):
    """What the kernel's added parameter points to. A `Row` for each argument follows it, and one for any other address.

    Masked-off lanes with no `other` get `poison` if their load is `poisoned_load`, or if that is -1. An access that is
    refused goes to a sink. `first` is the complement of the least program that has an event.
    """

    _fields_ = (
        *_words("poison", "poisoned_load", "watched_address", "records", "first", "unused0", "unused1", "unused2"),
        ("load_sink", ctypes.c_char * SINK_BYTES),
        ("store_sink", ctypes.c_char * SINK_BYTES),
    )


class Quick(ctypes.Structure):
    """When an access of one size needs no more thought. Its offset is below `dense`; or it is below `sparse`, and its
    products with the row's `reciprocals` are below `fractions`, modulo 2**64.
    """

    _fields_ = (*_words("dense", "sparse"), ("fractions", ctypes.c_uint64 * 2))


class Row(ctypes.Structure):
    """An argument's memory. `quick` is by the logarithm of an access's bytes, and all zeros if each must be examined.

    `gaps` has pairs of a pitch and the bytes of it that belong to the tensor, outermost first, and ends with a 0.
    """

    _fields_ = (
        *_words("start", "size_bytes", "shadow", "cell_shift", "finds_junk"),
        ("gaps", ctypes.c_int64 * (2 * MAX_GAP_LEVELS + 2)),
        ("reciprocals", ctypes.c_uint64 * 2),
        ("quick", Quick * QUICK_SIZES),
    )


@functools.lru_cache(1024)
def row_for(size_bytes: int, gaps: tuple[int, ...]) -> Row:
    """With no start. An offset times 2**64 / pitch is its place within a pitch, as a fraction, with no division."""
    row, levels = Row(size_bytes=size_bytes, cell_shift=-1), list(zip(gaps[::2], gaps[1::2], strict=True))
    row.gaps[: len(gaps)] = gaps
    if len(levels) > 2 or (gaps and (gaps[0] % gaps[-2] or gaps[0] * size_bytes >= 2**63)):
        return row
    row.reciprocals[: len(levels)] = [2**64 // pitch + 1 for pitch, _ in levels]
    for power, quick in enumerate(row.quick):
        starts = [max(extent - (1 << power) + 1, 0) for extent in (size_bytes, *gaps[1::2])]
        quick.dense, quick.sparse = 0 if gaps else starts[0], starts[0]
        fractions = [(count << 64) // pitch for count, pitch in zip(starts[1:], gaps[::2], strict=True)]
        quick.fractions[:] = [*fractions, 1, 1][:2]
    return row


class Record(ctypes.Structure):
    """A program's first event, and what its atomics may have synchronised. `other` is the stamp that it raced with."""

    _fields_ = tuple(_words("event", "site", "argument", "offset", "other", "releases", "release_site", "acquired"))


_G = "ptr addrspace(1)"


def _at(name: str, base: str, offset: object) -> str:
    return f"{name}.at = getelementptr i8, {_G} {base}, i64 {offset}"


def _get(name: str, base: str, offset: int) -> str:
    return f"{_at(name, base, offset)}\n  {name} = load i64, {_G} {name}.at, align 8"


def _set(base: str, field: Any, value: str) -> str:
    return f"{_at(f'{value}.field', base, field.offset)}\n  store i64 {value}, {_G} {value}.field.at, align 8"


def _record(name: str, program: str) -> str:
    return f"""{_get(f"{name}.all", "%state", Header.records.offset)}
  {name}.offset = mul i64 {program}, {ctypes.sizeof(Record)}
  {name}.address = add i64 {name}.all, {name}.offset
  {name} = inttoptr i64 {name}.address to {_G}"""


_ROW = f"""%row.number = mul i64 %argument, {ctypes.sizeof(Row)}
  %row.offset = add i64 %row.number, {ctypes.sizeof(Header)}
  %row = getelementptr i8, {_G} %state, i64 %row.offset
  {_get("%start", "%row", Row.start.offset)}
  %offset = sub i64 %address, %start
  %end = add i64 %offset, %bytes"""
_ACCESS = f"{_G} %state, i64 %thread, i64 %address, i64 %bytes, i64 %argument, i64 %site, i64 %kind"
_WHO = f"{_G} %state, i64 %program, i64 %argument, i64 %site"

#: The functions that `START` needs, by name.
BUILT_INS = ("_Z12get_group_idj", "_Z14get_num_groupsj", "_Z12get_local_idj")
#: The kernel's first instructions. `%xpu.thread` is twice the program's number, plus one in all but its first thread.
START = """  %xpu.x = call spir_func i64 @_Z12get_group_idj(i32 0){dbg}
  %xpu.y = call spir_func i64 @_Z12get_group_idj(i32 1){dbg}
  %xpu.z = call spir_func i64 @_Z12get_group_idj(i32 2){dbg}
  %xpu.nx = call spir_func i64 @_Z14get_num_groupsj(i32 0){dbg}
  %xpu.ny = call spir_func i64 @_Z14get_num_groupsj(i32 1){dbg}
  %xpu.local = call spir_func i64 @_Z12get_local_idj(i32 0){dbg}
  %xpu.planes = mul i64 %xpu.z, %xpu.ny
  %xpu.line = add i64 %xpu.planes, %xpu.y
  %xpu.lines = mul i64 %xpu.line, %xpu.nx
  %xpu.program = add i64 %xpu.lines, %xpu.x
  %xpu.twice = shl i64 %xpu.program, 1
  %xpu.is_later = icmp ne i64 %xpu.local, 0
  %xpu.later = zext i1 %xpu.is_later to i64
  %xpu.thread = or i64 %xpu.twice, %xpu.later
  %xpu.load_sink = getelementptr i8, ptr addrspace(1) {state}, i64 {load_sink}
  %xpu.store_sink = getelementptr i8, ptr addrspace(1) {state}, i64 {store_sink}"""

#: `xpu.examine` says whether an access may happen. So does `xpu.allows`, faster, given the offset of its `Quick` too.
FUNCTIONS = f"""
define internal spir_func i32 @xpu.allows({_ACCESS}, i64 %quick.offset) alwaysinline {{
  {_ROW}
  %quick = getelementptr i8, {_G} %row, i64 %quick.offset
  {_get("%dense", "%quick", Quick.dense.offset)}
  %is.inside = icmp ult i64 %offset, %dense
  br i1 %is.inside, label %yes, label %gaps
gaps:
  {_get("%sparse", "%quick", Quick.sparse.offset)}
  {_get("%outer", "%row", Row.reciprocals.offset)}
  {_get("%inner", "%row", Row.reciprocals.offset + 8)}
  {_get("%outer.limit", "%quick", Quick.fractions.offset)}
  {_get("%inner.limit", "%quick", Quick.fractions.offset + 8)}
  %outer.place = mul i64 %offset, %outer
  %inner.place = mul i64 %offset, %inner
  %in.span = icmp ult i64 %offset, %sparse
  %in.outer = icmp ult i64 %outer.place, %outer.limit
  %in.inner = icmp ult i64 %inner.place, %inner.limit
  %in.both = and i1 %in.outer, %in.inner
  %in.all = and i1 %in.span, %in.both
  br i1 %in.all, label %yes, label %ask
ask:
  %answer = call spir_func i32 @xpu.examine({_ACCESS})
  ret i32 %answer
yes:
  ret i32 1
}}

define internal spir_func i32 @xpu.examine({_ACCESS}) noinline {{
entry:
  {_ROW}
  %program = lshr i64 %thread, 1
  {_get("%size", "%row", Row.size_bytes.offset)}
  {_at("%gaps", "%row", Row.gaps.offset)}
  br label %level
level:
  %within = phi i64 [ %offset, %entry ], [ %inner, %descend ]
  %extent = phi i64 [ %size, %entry ], [ %inner.extent, %descend ]
  %pair = phi {_G} [ %gaps.at, %entry ], [ %next.at, %descend ]
  %starts.outside = icmp uge i64 %within, %extent
  %room = sub i64 %extent, %within
  %ends.outside = icmp ugt i64 %bytes, %room
  %outside = or i1 %starts.outside, %ends.outside
  br i1 %outside, label %refuse, label %inside
refuse:
  %good = select i1 %starts.outside, i64 0, i64 %room
  %first.bad = add i64 %offset, %good
  call spir_func void @xpu.report({_WHO}, i64 {Event.OUT_OF_BOUNDS:d}, i64 %first.bad, i64 0)
  ret i32 0
inside:
  %pitch = load i64, {_G} %pair, align 8
  %is.dense = icmp eq i64 %pitch, 0
  br i1 %is.dense, label %allow, label %descend
descend:
  %inner = urem i64 %within, %pitch
  {_at("%inner.extent", "%pair", 8)}
  %inner.extent = load i64, {_G} %inner.extent.at, align 8
  {_at("%next", "%pair", 16)}
  br label %level
allow:
  {_get("%shift", "%row", Row.cell_shift.offset)}
  %is.followed = icmp sge i64 %shift, 0
  br i1 %is.followed, label %follow, label %done
follow:
  call spir_func void @xpu.follow({_ACCESS})
  br label %done
done:
  ret i32 1
}}

define internal spir_func void @xpu.follow({_ACCESS}) noinline {{
entry:
  {_ROW}
  %program = lshr i64 %thread, 1
  {_get("%shift", "%row", Row.cell_shift.offset)}
  {_get("%shadow", "%row", Row.shadow.offset)}
  {_get("%finds.junk", "%row", Row.finds_junk.offset)}
  {_get("%watched", "%state", Header.watched_address.offset)}
  {_record("%own", "%program")}
  %step = shl i64 1, %shift
  %is.atomic = icmp uge i64 %kind, {Access.ATOMIC:d}
  br i1 %is.atomic, label %atomic, label %stamp
atomic:
  {_get("%had", "%own", Record.acquired.offset)}
  %acquires = and i64 %kind, 1
  %has = or i64 %had, %acquires
  {_set("%own", Record.acquired, "%has")}
  {_get("%before", "%own", Record.releases.offset)}
  %later = and i64 %thread, 1
  %counts = xor i64 %later, 1
  %after = add i64 %before, %counts
  {_set("%own", Record.releases, "%after")}
  {_set("%own", Record.release_site, "%site")}
  br label %stamp
stamp:
  {_get("%releases", "%own", Record.releases.offset)}
  %number = add i64 %program, 1
  %high = shl i64 %number, {PROGRAM_SHIFT}
  %middle = shl i64 %site, {SITE_SHIFT}
  %low = and i64 %releases, {RELEASES_MASK}
  %upper = or i64 %high, %middle
  %mine = or i64 %upper, %low
  br label %cell
cell:
  %at = phi i64 [ %offset, %stamp ], [ %next, %onward ]
  %here = add i64 %start, %at
  %has.shadow = icmp ne i64 %shadow, 0
  br i1 %has.shadow, label %race, label %locate
race:
  %index = lshr i64 %at, %shift
  %cell.offset = mul i64 %index, {CELL_BYTES}
  %cell.address = add i64 %shadow, %cell.offset
  %rival = call spir_func i64 @xpu.stamp({_G} %state, i64 %cell.address, i64 %mine, i64 %kind)
  %races = icmp ne i64 %rival, 0
  br i1 %races, label %report, label %onward
locate:
  %word.address = and i64 %here, -4
  %word.at = inttoptr i64 %word.address to {_G}
  %word = load i32, {_G} %word.at, align 4
  %is.junk = icmp eq i32 %word, {JUNK}
  %reads = icmp ne i64 %kind, {Access.STORE:d}
  %wants.junk = icmp ne i64 %finds.junk, 0
  %reads.junk = and i1 %is.junk, %reads
  %found.junk = and i1 %reads.junk, %wants.junk
  %writes = icmp ne i64 %kind, {Access.LOAD:d}
  %is.watched = icmp eq i64 %here, %watched
  %found.watched = and i1 %writes, %is.watched
  %found = or i1 %found.junk, %found.watched
  %located = select i1 %found.junk, i64 {Event.READ_JUNK:d}, i64 {Event.WROTE_WATCHED:d}
  br i1 %found, label %report, label %onward
report:
  %event = phi i64 [ {Event.RACE:d}, %race ], [ %located, %locate ]
  %other = phi i64 [ %rival, %race ], [ 0, %locate ]
  call spir_func void @xpu.report({_WHO}, i64 %event, i64 %at, i64 %other)
  br label %onward
onward:
  %next = add i64 %at, %step
  %more = icmp ult i64 %next, %end
  br i1 %more, label %cell, label %done
done:
  ret void
}}

; Leaves a stamp in a cell, and returns one that races with it, or 0. Each side writes before it reads the other's slot,
; so that of two programs that run at once, one sees the other.
define internal spir_func i64 @xpu.stamp({_G} %state, i64 %cell.address, i64 %mine, i64 %kind) {{
  %stores = inttoptr i64 %cell.address to {_G}
  %atomics = getelementptr i64, {_G} %stores, i64 1
  %loads = getelementptr i64, {_G} %stores, i64 2
  %older = getelementptr i64, {_G} %stores, i64 3
  %is.load = icmp eq i64 %kind, {Access.LOAD:d}
  %is.store = icmp eq i64 %kind, {Access.STORE:d}
  %is.atomic = icmp uge i64 %kind, {Access.ATOMIC:d}
  %written = select i1 %is.store, i64 0, i64 1
  %slot = select i1 %is.load, i64 2, i64 %written
  %slot.at = getelementptr i64, {_G} %stores, i64 %slot
  %replaced = atomicrmw xchg {_G} %slot.at, i64 %mine seq_cst, align 8
  %difference = xor i64 %replaced, %mine
  %other.program = lshr i64 %difference, {PROGRAM_SHIFT}
  %is.foreign = icmp ne i64 %other.program, 0
  %keeps = and i1 %is.foreign, %is.load
  br i1 %keeps, label %keep, label %compare
keep:
  store volatile i64 %replaced, {_G} %older, align 8
  br label %compare
compare:
  %last.store = load volatile i64, {_G} %stores, align 8
  %last.atomic = load volatile i64, {_G} %atomics, align 8
  %last.load = load volatile i64, {_G} %loads, align 8
  %older.load = load volatile i64, {_G} %older, align 8
  %a = select i1 %is.store, i64 %replaced, i64 %last.store
  %b = select i1 %is.atomic, i64 0, i64 %last.atomic
  %c = select i1 %is.load, i64 0, i64 %last.load
  %d = select i1 %is.load, i64 0, i64 %older.load
  %after.d = call spir_func i64 @xpu.if_unordered({_G} %state, i64 %mine, i64 %d, i64 0)
  %after.c = call spir_func i64 @xpu.if_unordered({_G} %state, i64 %mine, i64 %c, i64 %after.d)
  %after.b = call spir_func i64 @xpu.if_unordered({_G} %state, i64 %mine, i64 %b, i64 %after.c)
  %after.a = call spir_func i64 @xpu.if_unordered({_G} %state, i64 %mine, i64 %a, i64 %after.b)
  ret i64 %after.a
}}

; Another program's access is ordered before ours if an atomic of its own followed it, and we have acquired.
define internal spir_func i64 @xpu.if_unordered({_G} %state, i64 %mine, i64 %theirs, i64 %otherwise) {{
  %we = lshr i64 %mine, {PROGRAM_SHIFT}
  %they = lshr i64 %theirs, {PROGRAM_SHIFT}
  %is.empty = icmp eq i64 %they, 0
  %is.own = icmp eq i64 %they, %we
  %is.harmless = or i1 %is.empty, %is.own
  br i1 %is.harmless, label %harmless, label %foreign
harmless:
  ret i64 %otherwise
foreign:
  %program = sub i64 %we, 1
  %rival = sub i64 %they, 1
  {_record("%own", "%program")}
  {_record("%other", "%rival")}
  {_get("%acquired", "%own", Record.acquired.offset)}
  {_get("%releases", "%other", Record.releases.offset)}
  {_get("%release.site", "%other", Record.release_site.offset)}
  %changes = xor i64 %releases, %theirs
  %since = and i64 %changes, {RELEASES_MASK}
  %released.since = icmp ne i64 %since, 0
  %shifted = lshr i64 %theirs, {SITE_SHIFT}
  %site = and i64 %shifted, {SITE_MASK}
  %released.below = icmp uge i64 %release.site, %site
  %released = or i1 %released.since, %released.below
  %has.acquired = icmp ne i64 %acquired, 0
  %is.ordered = and i1 %released, %has.acquired
  %result = select i1 %is.ordered, i64 %otherwise, i64 %theirs
  ret i64 %result
}}

; A program keeps its first event, with the least offset at which that happens.
define internal spir_func void @xpu.report({_WHO}, i64 %event, i64 %offset, i64 %other) noinline {{
  {_record("%own", "%program")}
  {_get("%old.event", "%own", Record.event.offset)}
  {_get("%old.site", "%own", Record.site.offset)}
  {_get("%old.offset", "%own", Record.offset.offset)}
  %is.first = icmp eq i64 %old.event, 0
  %same.site = icmp eq i64 %old.site, %site
  %is.less = icmp ult i64 %offset, %old.offset
  %is.better = and i1 %same.site, %is.less
  %replaces = or i1 %is.first, %is.better
  br i1 %replaces, label %write, label %done
write:
  {_set("%own", Record.event, "%event")}
  {_set("%own", Record.site, "%site")}
  {_set("%own", Record.argument, "%argument")}
  {_set("%own", Record.offset, "%offset")}
  {_set("%own", Record.other, "%other")}
  {_at("%first", "%state", Header.first.offset)}
  %complement = xor i64 %program, -1
  %old.first = atomicrmw umax {_G} %first.at, i64 %complement monotonic, align 8
  br label %done
done:
  ret void
}}
"""
