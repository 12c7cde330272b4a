"""A stored report as the measure of a later one: which of its kernels is which, and what counts as worse."""

from __future__ import annotations

import itertools
import math
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from xpu_core._formats.compiler_names import compiler_name
from xpu_core._formats.locations import source_file
from xpu_core._report.model import KernelReport, Report

#: The kernels that were built from one function, by its location.
_Functions = dict[str, list[KernelReport]]


class _Likeness(NamedTuple):
    """How sure it is that two functions of one name are the same. A checkout may be anywhere, and lines move."""

    #: How many parts their paths have in common, from the end.
    path: int
    code: bool
    location: bool


class Baseline:
    def __init__(self, report: Report) -> None:
        kernels = [old.model_copy(update={"target": old.target or report.target or ""}) for old in report.kernels]
        self._functions = _functions_by_name(kernels)
        self._compilers: dict[str, set[str]] = {report.target or "": set()}
        for old in kernels:
            self._compilers.setdefault(old.target, set()).add(compiler_name(old.compiler))
        self.targets = list(self._compilers)
        self.has_profiles = any(old.profile for old in kernels)

    def regressions(self, kernels: Sequence[KernelReport]) -> Iterator[tuple[KernelReport, str]]:
        for name, functions in _functions_by_name(kernels).items():
            earlier = _pair(functions, self._functions.get(name, {}))
            for location, own in functions.items():
                for kernel in own:
                    olds = earlier.get(location, [])
                    found = (*_spills_more(kernel, _nearest(kernel, olds)), *_losses(kernel, olds))
                    yield from ((kernel, text) for text in found)

    def compiler_changes(self, kernels: Iterable[KernelReport]) -> Iterator[str]:
        """A sentence for each target whose figures are from another compiler only."""
        for target, compiler in dict.fromkeys((kernel.target, compiler_name(kernel.compiler)) for kernel in kernels):
            olds = self._compilers.get(target, set()) - {""}
            if olds and compiler not in olds:
                yield (
                    f"The baseline for {target} is from another compiler ({'; '.join(sorted(olds))}) than this run "
                    f"({compiler}), so its figures can differ with no change in the kernels. Make a new baseline."
                )


def _functions_by_name(kernels: Iterable[KernelReport]) -> dict[tuple[str, str], _Functions]:
    found: dict[tuple[str, str], _Functions] = {}
    for kernel in kernels:
        found.setdefault((kernel.target, kernel.name), {}).setdefault(kernel.location, []).append(kernel)
    return found


def _pair(news: _Functions, olds: _Functions) -> _Functions:
    """The old kernels of each function that is not new. The likest pair off first, and are then no match for others."""
    likeness = {(new, old): like for new in news for old in olds if (like := _likeness(news[new], olds[old]))}
    paired: _Functions = {}
    taken: set[str] = set()
    for _, pairs in itertools.groupby(sorted(likeness, key=likeness.__getitem__, reverse=True), likeness.get):
        for new, old in [(new, old) for new, old in pairs if new not in paired and old not in taken]:
            paired.setdefault(new, []).extend(olds[old])
            taken.add(old)
    for (new, old), like in likeness.items():  # one function may have run from two checkouts, or in two graphs
        if like.code and (like.path or not source_file(news[new][0])):
            paired.setdefault(new, olds[old])
    return paired


def _likeness(new: Sequence[KernelReport], old: Sequence[KernelReport]) -> _Likeness | None:
    """None where another file has other code. The file of a generated kernel says nothing."""
    (file, _, line), (old_file, _, old_line) = (each[0].location.rpartition(":") for each in (new, old))
    shares_code = not {kernel.code for kernel in new}.isdisjoint(filter(None, (kernel.code for kernel in old)))
    if not source_file(new[0]) or not source_file(old[0]):
        return _Likeness(0, shares_code, False)
    ends = [PurePath(os.path.normpath(each)).parts[::-1] for each in (file, old_file)]
    common = sum(itertools.takewhile(bool, map(operator.eq, *ends)))
    return _Likeness(common, shares_code, line == old_line) if common or shares_code else None


def _nearest(kernel: KernelReport, olds: Sequence[KernelReport]) -> Sequence[KernelReport]:
    """Those of the same compiler if there are any, then of the same specialisation, then with the same code."""
    olds = [old for old in olds if compiler_name(old.compiler) == compiler_name(kernel.compiler)] or olds
    same = [old for old in olds if old.signature == kernel.signature]
    return [old for old in same if old.code == kernel.code] or same or olds


def _spills_more(kernel: KernelReport, olds: Sequence[KernelReport]) -> Iterator[str]:
    """A larger spill than the worst, or less occupancy for the same. A new kernel must not spill."""
    spill, old_spill = kernel.spill_bytes or 0, max((old.spill_bytes or 0 for old in olds), default=0)
    old_occupancy = min((old.occupancy or 0 for old in olds), default=0)
    if spill > old_spill:
        yield f"spills {spill} bytes, " + (f"up from {old_spill}" if olds else "and is new")
    elif spill == old_spill and kernel.occupancy is not None and kernel.occupancy < old_occupancy:
        yield f"has {kernel.occupancy:.0%} occupancy, down from {old_occupancy:.0%}"


def _losses(kernel: KernelReport, olds: Sequence[KernelReport]) -> Iterator[str]:
    """What the profiles showed, and this one does not."""
    profiles = [old.profile for old in _nearest(kernel, [old for old in olds if old.profile]) if old.profile]
    if not (now := kernel.profile) or not profiles:
        return
    for count, what in (("dpas", "the matrix engine (DPAS)"), ("block_load", "2D block loads")):
        if count not in now.counts and all(count in old.counts for old in profiles):
            yield f"no longer uses {what}"
    old_width = min(old.load_width or math.inf for old in profiles)
    if (now.load_width or math.inf) < old_width < math.inf:
        yield f"has a load width of {now.load_width} bytes a lane, down from {old_width}"
