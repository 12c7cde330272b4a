"""Profiles as plain text: findings, and source with its counts."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator

from xpu_core._report.profile import Counts, Finding, Profile

CAVEAT = "Profiles are static counts of one thread's instructions, not times."
#: A title for each column, and what it counts.
COLUMNS = {
    "Instr.": ("instructions",),
    "Spills": ("spill",),
    "Fills": ("fill",),
    "Loads": ("load",),
    "Stores": ("store",),
    "Atomics": ("atomic",),
    "2D": ("block_load", "block_store"),
    "Local": ("local_load", "local_store"),
    "Barriers": ("barrier",),
    "DPAS": ("dpas",),
}


def short(location: str) -> str:
    """A location relative to site-packages or to the working directory."""
    location = location.rpartition("/site-packages/")[2]
    with contextlib.suppress(FileNotFoundError):  # the program has deleted the working folder
        return location.removeprefix(f"{os.getcwd()}/")
    return location


def describe(finding: Finding) -> str:
    caller = f", called from {short(finding.caller)}" * bool(finding.caller)
    return f"{finding.kind} at {short(finding.location)}{caller}: {finding.message}. {finding.advice}."


def cells(counts: Counts) -> list[str]:
    """The text of each of `COLUMNS`. Loads and stores include their bytes per lane, as in `4x16B`."""
    widths = {"Loads": counts.load_width, "Stores": counts.store_width}
    totals = {title: sum(counts.counts.get(key, 0) for key in keys) for title, keys in COLUMNS.items()}
    return [f"{total or ''}{f'x{widths[title]}B' if widths.get(title) else ''}" for title, total in totals.items()]


def annotated_source(profile: Profile) -> Iterator[str]:
    """The source as rows of a table of counts, without empty columns. `*` marks a loop, and `>` a helper's line."""
    if profile.ops:
        yield f"From: {', '.join(profile.ops)}"
    rows = [[*COLUMNS, "Loop", "Line", "Source"], [*cells(profile), "*" * profile.in_loop, "all", ""]]
    for line in profile.lines:
        file, _, number = line.location.rpartition(":")
        source = f"> {line.source.strip()}  ({os.path.basename(file)})" if line.caller else line.source
        rows.append([*cells(line), "*" * line.in_loop, number, source])
    widths = {at: max(len(row[at]) for row in rows) for at, total in enumerate(rows[1][:-1]) if total}
    for row in rows:
        yield "  ".join([*(row[at].rjust(width) for at, width in widths.items()), row[-1]]).rstrip()


def ranked(profiles: Iterable[tuple[str, Profile | None]]) -> list[tuple[str, Finding]]:
    """Each distinct finding with its kernel's name, the likely costliest first."""
    findings = [(name, finding) for name, profile in profiles if profile for finding in profile.findings]
    first: dict[tuple[str, ...], tuple[str, Finding]] = {}
    for name, finding in sorted(findings, key=lambda pair: pair[1].rank):
        first.setdefault((name, finding.kind, finding.location), (name, finding))
    return list(first.values())
