"""A kernel's instructions, added up for each line of source."""

from __future__ import annotations

import base64
import linecache
import os
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from xpu_core import Finding, Line, Profile
from xpu_core_l0._profile.attribution import Place, Placed
from xpu_core_l0._profile.findings import turns

_MAX_COLUMNS, _MAX_LINES = 400, 5000


def make_profile(placed: Sequence[Placed], findings: tuple[Finding, ...], home: Place) -> Profile:
    groups: dict[Place, list[Placed]] = defaultdict(list)
    for item in placed:
        groups[item.place].append(item)
    called_from = [int(place.caller.rpartition(":")[2]) for place in groups if place.caller]
    last = max(
        [*called_from, *(place.line for place in groups if place.file == home.file and not place.caller)], default=0
    )
    body = [Place(home.file, line) for line in range(home.line, min(last + 1, home.line + _MAX_LINES))]
    places = sorted({*groups, *filter(_source, body)}, key=_order)
    rows = {place: row for row, place in enumerate(places)}
    listing = "\n".join(f"{rows[place]}\t{each.offset}\t{'*' * each.in_loop}\t{each.text}" for each, place, _ in placed)
    return Profile(
        findings=findings,
        lines=tuple(
            Line(location=place.location, caller=place.caller, source=_source(place), **_counts(groups[place]))
            for place in places
        ),
        listing=base64.b64encode(zlib.compress(listing.encode())).decode(),
        **_counts(placed),
    )


def _order(place: Place) -> tuple[object, ...]:
    """A helper's lines follow the line that calls it."""
    file, _, line = (place.caller or place.location).rpartition(":")
    return file, int(line), bool(place.caller), place


def _source(place: Place) -> str:
    """The text of a line. A zebin is untrusted and can name any path, so only Python files are read."""
    if place.file in linecache.cache or (place.file.endswith(".py") and os.path.isfile(place.file)):
        return linecache.getline(place.file, place.line).rstrip()[:_MAX_COLUMNS]
    return ""


def _counts(items: Sequence[Placed]) -> dict[str, Any]:
    counts = Counter[str](item.instruction.kind for item in items if item.instruction.kind != "other")
    return {
        "counts": {"instructions": len(items), **counts} if items else {},
        "load_width": _bulk_width(items, "load"),
        "store_width": _bulk_width(items, "store"),
        "in_loop": any(item.instruction.in_loop for item in items),
    }


def _bulk_width(items: Sequence[Placed], kind: str) -> int | None:
    """The width that moves the most bytes, or the narrower of two that move as many."""
    moved = Counter[int]()
    for item in items:
        if item.instruction.kind == kind and item.instruction.lane_bytes:
            moved[item.instruction.lane_bytes] += item.instruction.lane_bytes * turns(item)
    return max(sorted(moved), key=moved.__getitem__, default=None)
