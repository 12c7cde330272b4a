"""The records that Python and the machine code share."""

from __future__ import annotations

import ctypes
import enum
from typing import Any

MAX_LANES = 32
#: The size of a register that holds one value for the whole warp.
UNIFORM_BYTES = 8


def integers(names: str) -> list[tuple[str, Any]]:
    return [(name, ctypes.c_int64) for name in names.split()]


class Pause(enum.IntEnum):
    """Why a warp, or a machine, has stopped."""

    AT_END = 0
    AT_BARRIER = 1
    OUT_OF_FUEL = 2
    #: An assert has failed, or a check has a finding.
    FAILED = 3


class Access(enum.IntEnum):
    LOAD = 0
    STORE = 1
    ATOMIC = 2
    #: An atomic whose result is used, as that of a lock or a ticket is.
    ACQUIRE = 3
    PREFETCH = 4


class Launch(ctypes.Structure):
    """What the host threads of one launch share."""

    _fields_ = (
        # The register code, its length in operations, the address of each kind of operation, and the constant tables.
        *integers("code operations table constants"),
        # The first bytes of each register file: the arguments and the constants.
        *integers("presets preset_bytes"),
        # Warps have a register file each, or share one. A file ends with private memory.
        *integers("warps lanes files file_bytes private_offset"),
        # The bytes to which the target aligns the base of a 2D block access.
        *integers("block_alignment"),
        *integers("grid_x grid_y grid_z"),
        # Programs are taken `batch` at a time. Those from `limit` on are not run.
        *integers("taken batch limit"),
        # The address of a `Watch`, or 0.
        *integers("watch reverse_warps"),
    )


class Watch(ctypes.Structure):
    """What the memory operations of a checked launch call, and the data for those functions."""

    _fields_ = tuple(integers("admit note_block regions settings"))


class Finding(ctypes.Structure):
    """An access that a check objects to. The `other` fields are for the other side of a race."""

    _fields_ = tuple(integers("event site region offset program warp other_site other_program other_warp"))


class Machine(ctypes.Structure):
    """One host thread's part of a launch. It runs one program at a time."""

    _fields_ = (
        *integers("launch warps files local_memory is_set_up"),
        # About how many more operations it may execute before it returns to Python.
        *integers("fuel"),
        *integers("program batch_end is_in_program id_x id_y id_z"),
        # The warp whose turn it is, whether any warp waits at a barrier, and how many barriers all have passed.
        *integers("turn is_waiting barriers"),
        *integers("assert_message assert_file assert_line"),
        ("finding", Finding),
    )


class Waiting(ctypes.Structure):
    """Lanes that a branch has sent further down in the code."""

    _fields_ = tuple(integers("place lanes"))


class Warp(ctypes.Structure):
    """`waiting` is sorted, from a sentinel past the code's end down to the entry at `nearest`."""

    _fields_ = (*integers("machine index registers resume active nearest"), ("waiting", Waiting * (MAX_LANES + 2)))
