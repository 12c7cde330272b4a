"""Compares a run with a stored report: matches the kernels of the two, and finds those that got worse."""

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


class _Similarity(NamedTuple):
    """Evidence that two functions with one name are the same, strongest first. Paths and lines may have changed."""

    #: The number of trailing path components in common.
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
        """Each kernel that is worse than in the baseline, with a phrase that says how."""
        for name, functions in _functions_by_name(kernels).items():
            earlier = _match_functions(functions, self._functions.get(name, {}))
            for location, own in functions.items():
                olds = earlier.get(location, [])
                built, profiled = _Index(olds), _Index(old for old in olds if old.profile)
                for kernel in own:
                    for text in _spill_regressions(kernel, built.most_comparable(kernel)):
                        yield kernel, text
                    yield from (
                        (kernel, text) for text in _profile_regressions(kernel, profiled.most_comparable(kernel))
                    )

    def compiler_changes(self, kernels: Iterable[KernelReport]) -> Iterator[str]:
        """A warning for each target whose baseline was built only by other compilers than this run's."""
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


def _match_functions(news: _Functions, olds: _Functions) -> _Functions:
    """The baseline's kernels for each current function that it has. The most similar pairs are matched first."""
    similarity = {(new, old): score for new in news for old in olds if (score := _similarity(news[new], olds[old]))}
    paired: _Functions = {}
    taken: set[str] = set()
    for _, pairs in itertools.groupby(sorted(similarity, key=similarity.__getitem__, reverse=True), similarity.get):
        for new, old in [(new, old) for new, old in pairs if new not in paired and old not in taken]:
            paired.setdefault(new, []).extend(olds[old])
            taken.add(old)
    for (new, old), score in similarity.items():  # one function may have run from two checkouts, or in two graphs
        if score.code and (score.path or not source_file(news[new][0])):
            paired.setdefault(new, olds[old])
    return paired


def _similarity(new: Sequence[KernelReport], old: Sequence[KernelReport]) -> _Similarity | None:
    """None if neither path nor code matches. For a generated kernel only the code counts, as its path is arbitrary."""
    (file, _, line), (old_file, _, old_line) = (each[0].location.rpartition(":") for each in (new, old))
    shares_code = not {kernel.code for kernel in new}.isdisjoint(filter(None, (kernel.code for kernel in old)))
    if not source_file(new[0]) or not source_file(old[0]):
        return _Similarity(0, shares_code, False)
    ends = [PurePath(os.path.normpath(each)).parts[::-1] for each in (file, old_file)]
    common = sum(itertools.takewhile(bool, map(operator.eq, *ends)))
    return _Similarity(common, shares_code, line == old_line) if common or shares_code else None


class _Index:
    """One function's kernels in the baseline, which may be thousands of specialisations."""

    def __init__(self, olds: Iterable[KernelReport]) -> None:
        #: By compiler, or None for any, and then also by signature, and by signature and code.
        self._olds: dict[tuple[str | None, ...], list[KernelReport]] = {}
        for old in olds:
            for compiler in (compiler_name(old.compiler), None):
                for key in self._keys(compiler, old):
                    self._olds.setdefault(key, []).append(old)

    def most_comparable(self, kernel: KernelReport) -> Sequence[KernelReport]:
        """Narrow them to the same compiler, then signature, then code, skipping any step that would leave none."""
        compiler = compiler_name(kernel.compiler)
        keys = self._keys(compiler if (compiler,) in self._olds else None, kernel)
        return next((self._olds[key] for key in keys if key in self._olds), [])

    @staticmethod
    def _keys(compiler: str | None, kernel: KernelReport) -> list[tuple[str | None, ...]]:
        return [(compiler, kernel.signature, kernel.code), (compiler, kernel.signature), (compiler,)]


def _spill_regressions(kernel: KernelReport, olds: Sequence[KernelReport]) -> Iterator[str]:
    """A larger spill than the baseline's worst, or lower occupancy at the same spill. A new kernel must not spill."""
    spill, old_spill = kernel.spill_bytes or 0, max((old.spill_bytes or 0 for old in olds), default=0)
    old_occupancy = min((old.occupancy or 0 for old in olds), default=0)
    if spill > old_spill:
        yield f"spills {spill} bytes, " + (f"up from {old_spill}" if olds else "and is new")
    elif spill == old_spill and kernel.occupancy is not None and kernel.occupancy < old_occupancy:
        yield f"has {kernel.occupancy:.0%} occupancy, down from {old_occupancy:.0%}"


def _profile_regressions(kernel: KernelReport, olds: Sequence[KernelReport]) -> Iterator[str]:
    """DPAS, 2D block loads or load width that the baseline's profiles had and this one has lost."""
    profiles = [old.profile for old in olds if old.profile]
    if not (now := kernel.profile) or not profiles:
        return
    for count, what in (("dpas", "the matrix engine (DPAS)"), ("block_load", "2D block loads")):
        if count not in now.counts and all(count in old.counts for old in profiles):
            yield f"no longer uses {what}"
    old_width = min(old.load_width or math.inf for old in profiles)
    if (now.load_width or math.inf) < old_width < math.inf:
        yield f"has a load width of {now.load_width} bytes a lane, down from {old_width}"
