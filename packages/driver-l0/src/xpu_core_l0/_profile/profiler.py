"""From one kernel's machine code to its profile."""

from __future__ import annotations

from xpu_core import FormatError, MachineCode, Profile
from xpu_core_l0._profile.attribution import Attribution, Place
from xpu_core_l0._profile.debug_lines import DebugLines, read_debug_lines
from xpu_core_l0._profile.findings import Evidence, find
from xpu_core_l0._profile.lines import make_profile
from xpu_core_l0._profile.listing import Instruction, read_listing
from xpu_core_l0._profile.outline import Outline, outline


def profile(code: MachineCode) -> Profile:
    """Raises `FormatError` where the code or its IR cannot be read."""
    instructions = _instructions(code)
    debug = DebugLines("", [()] * len(instructions))
    if code.by_line:
        debug = read_debug_lines(code.binary, [each.offset for each in instructions])
    ir, lanes = Outline([], set()), 1
    if code.program:
        ir = outline(code.ttgir, [param.name for param in code.program.params])
        lanes = code.program.num_warps * code.program.sub_group_size
    file, _, line = code.location.rpartition(":")
    home = Place(file, int(line)) if line.isdecimal() else _first_place(debug)
    attribution = Attribution(debug, ir, home)
    placed = attribution.place(instructions)
    evidence = Evidence(
        placed=placed, operations=ir.operations, place_of=attribution.place_of, features=code.features, lanes=lanes
    )
    return make_profile(placed, find(evidence), home)


def _instructions(code: MachineCode) -> list[Instruction]:
    instructions = read_listing(code.listing)
    if not instructions:
        raise FormatError(f"the disassembler gave no code for {code.name}")
    if code.spill_bytes and not any(each.kind in ("spill", "fill") for each in instructions):
        raise FormatError(f"{code.name} spills with messages that this version does not know")
    return instructions


def _first_place(debug: DebugLines) -> Place:
    """The kernel's first line with code, as a substitute for its definition when only the binary is known."""
    own = (frames[-1].line for frames in debug.frames if frames and frames[-1].file == debug.file)
    return Place(debug.file, min(own, default=0))
