"""Maps a zebin's machine instructions to source positions, from its DWARF sections."""

from __future__ import annotations

import io
import os
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from xpu_core import FormatError, printable

_RELOCATION_64_BIT = 1


class Position(NamedTuple):
    file: str
    line: int
    column: int = 0


#: A position, then the calls through which it was inlined, from the inside out.
Frames = tuple[Position, ...]


class DebugLines(NamedTuple):
    #: The file that defined the kernel when it was built.
    file: str
    #: One entry for each requested offset. It is empty if the compiler recorded no line.
    frames: list[Frames]


def read_debug_lines(zebin: bytes, offsets: Sequence[int]) -> DebugLines:
    """The zebin must hold one kernel, and `offsets` must ascend. Raises `FormatError` for damaged sections."""
    from elftools.elf.elffile import ELFFile

    try:
        elf = ELFFile(io.BytesIO(zebin))
        if not elf.get_section_by_name(".debug_line"):
            return DebugLines("", [()] * len(offsets))
        dwarf = ELFFile(io.BytesIO(_relocated(elf, zebin))).get_dwarf_info(False, follow_links=False)
        return _read(dwarf, next(dwarf.iter_CUs()), offsets)
    except Exception as error:  # pyelftools raises many types on bad input
        raise FormatError(f"Damaged zebin: its debug lines cannot be read ({error!r:.100})") from None


def _relocated(elf: Any, zebin: bytes) -> bytearray:
    """Apply Intel's relocations, which pyelftools does not know. With one kernel, each value is just its addend."""
    data, relocations = bytearray(zebin), elf.get_section_by_name(".rela.debug_info")
    for relocation in relocations.iter_relocations() if relocations else ():
        start = elf.get_section(relocations["sh_info"])["sh_offset"] + relocation["r_offset"]
        struct.pack_into(
            "<Q" if relocation["r_info_type"] == _RELOCATION_64_BIT else "<I", data, start, relocation["r_addend"]
        )
    return data


def _read(dwarf: Any, unit: Any, offsets: Sequence[int]) -> DebugLines:
    top, program = unit.get_top_DIE(), dwarf.line_program_for_CU(unit)
    rows = [entry.state for entry in program.get_entries() if entry.state and not entry.state.end_sequence]
    folders = [_text(top, "DW_AT_comp_dir"), *map(os.fsdecode, program["include_directory"])]
    files = ["", *(_path(folders[0], folders[f.dir_index], os.fsdecode(f.name)) for f in program["file_entry"])]
    starts = {row.address: Position(files[row.file], row.line, row.column) for row in rows}
    callers: dict[int, Frames] = {}
    for call, begin, end in _calls(dwarf, top, files):
        for offset in range(begin, min(end, offsets[-1] + 1), 8):
            callers[offset] = (call, *callers.get(offset, ()))
    frames: list[Frames] = []
    position = Position("", 0)
    for offset in offsets:
        position = starts.get(offset, position)
        frames.append((position,) * bool(position.line) + callers.get(offset, ()))
    return DebugLines(_path(folders[0], _text(top, "DW_AT_name")), frames)


def _calls(dwarf: Any, entry: Any, files: Sequence[str]) -> Iterator[tuple[Position, int, int]]:
    """Each inlined call, with the start and end offsets of its code. Outer calls come first."""
    values = {name.removeprefix("DW_AT_"): a.value for name, a in entry.attributes.items() if isinstance(name, str)}
    if entry.tag == "DW_TAG_inlined_subroutine" and values.get("call_line"):
        call = Position(files[values["call_file"]], values["call_line"])
        if "ranges" in values:
            for code_range in dwarf.range_lists().get_range_list_at_offset(values["ranges"], entry.cu):
                yield call, code_range.begin_offset, code_range.end_offset
        elif "low_pc" in values:
            yield call, values["low_pc"], values["high_pc"]
    for child in entry.iter_children():
        yield from _calls(dwarf, child, files)


def _path(*parts: str) -> str:
    return printable(os.path.join(*parts))


def _text(entry: Any, name: str) -> str:
    return os.fsdecode(entry.attributes[name].value) if name in entry.attributes else ""
