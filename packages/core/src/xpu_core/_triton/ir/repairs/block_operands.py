"""The operands that Triton itself works out for a 2D block instruction, brought within the hardware's rules."""

from __future__ import annotations

import re

from xpu_core._model.block_io import CACHE_LINE
from xpu_core._triton.ir.block_calls import BlockCall, edit_block_calls

_ARITHMETIC = r"(inttoptr|ptrtoint|getelementptr|trunc|and|or|add|sub) "
#: A block's row takes a cache line at most, so wherever it starts it ends within this many bytes of a line's start.
_TWO_LINES = 2 * CACHE_LINE
_POINTER_TILE = re.compile(r'(\btt\.(?:load|store) .*)ttig\.block_io = "\w+"(?:, )?(?=.*x!tt\.ptr<)')


def align_bases(llir: str) -> str:
    """Round each base down to a cache line, as Triton does from 3.4: intel-xpu-backend-for-triton#3373.

    Triton 3.3 moves the width and the column of loads to match but leaves the base, and does neither for the rest.
    """

    def align(call: BlockCall) -> None:
        base = call["base"]
        if not call.derives_from("width", r"^ptrtoint ", r"(?!(tail )?call|load|sub)"):
            excess = _excess(call, base)
            call["width"] = call.add(f"add i32 {call['width']}, {excess}")
            call["column"] = call.add(f"add i32 {call['column']}, {_in_elements(call, excess)}")
        call["base"] = call.add(f"and i64 {base}, {-CACHE_LINE}")

    return edit_block_calls(llir, align)


def fit_invented_surfaces(llir: str) -> str:
    """A tensor of pointers has no surface, so Triton invents one: just large enough for the block, and often forbidden.

    Its width may be under the least or over the pitch, as in intel-xpu-backend-for-triton#7698 and #7463. Any other
    surface that holds the block gives the same result. A prefetch has no result, so a forbidden one is left out.
    """

    def fit(call: BlockCall) -> None:
        known = call.constants()
        if call.is_prefetch and known.broken_rule():
            call.is_removed = True
        elif call.is_prefetch and known.height and known.pitch:
            call["width"] = _clamped(call, call["width"], CACHE_LINE, known.pitch)
        elif pitch := _invented_pitch(call):
            _around_the_block(call, pitch)

    return edit_block_calls(llir, fit)


def has_straddling_rows(llir: str) -> bool:
    """Whether a tensor of pointers has a pitch between one and two cache lines.

    Its rows then start anywhere in a line, and some end further from that line's start than any width can reach.
    """
    pitches: list[int] = []
    edit_block_calls(llir, lambda call: pitches.append(_invented_pitch(call)))
    return any(CACHE_LINE < pitch < _TWO_LINES for pitch in pitches)


def without_pointer_blocks(ttgir: str) -> str:
    """Have Triton gather and scatter every tensor of pointers."""
    return _POINTER_TILE.sub(r"\1", ttgir).replace(", } : ", "} : ")


def _invented_pitch(call: BlockCall) -> int:
    """0 unless it loads or stores a tensor of pointers, for which Triton takes the address from the first lane."""
    known, first_lane = call.constants(), r"sub_group_shufflelj\(i64 %[\w.]+, i32 0\)"
    if call.is_prefetch or not known.height or not call.derives_from("base", first_lane, _ARITHMETIC):
        return 0
    return _TWO_LINES if known.height == 1 else known.pitch or 0  # a single row can have any pitch


def _around_the_block(call: BlockCall, pitch: int) -> None:
    """Start the surface at the cache line in which the block starts."""
    offset = call.add(f"mul i32 {call['column']}, {call.element_bytes}")
    offset = call.add(f"sext i32 {offset} to i64")
    start = call.add(f"add i64 {call['base']}, {offset}")
    excess = _excess(call, start)
    call["base"], call["column"] = call.add(f"and i64 {start}, {-CACHE_LINE}"), _in_elements(call, excess)
    call["pitch"] = pitch
    if pitch >= _TWO_LINES:
        call["width"] = _TWO_LINES
    else:  # rows of one line, which fit if the tensor starts on a line
        call["width"] = _clamped(call, call.add(f"add i32 {excess}, {call.row_bytes}"), CACHE_LINE, _TWO_LINES)


def _excess(call: BlockCall, address: str) -> str:
    """The bytes by which an address lies past the start of its cache line."""
    low = call.add(f"trunc i64 {address} to i32")
    return call.add(f"and i32 {low}, {CACHE_LINE - 1}")


def _in_elements(call: BlockCall, size: str) -> str:
    return call.add(f"lshr i32 {size}, {call.element_bytes.bit_length() - 1}")


def _clamped(call: BlockCall, value: str, least: int, most: int) -> str:
    for test, limit in (("ult", least), ("ugt", most)):
        is_beyond = call.add(f"icmp {test} i32 {value}, {limit}")
        value = call.add(f"select i1 {is_beyond}, i32 {limit}, i32 {value}")
    return value
