"""The spill search: find the most preferred candidate that does not spill, in few trial builds.

A trial that spills shows what a thread needs: its register file plus its spill. That need is taken to scale with the
data that a warp holds, which predicts how full each other candidate's register file would be.
"""

from __future__ import annotations

import abc
from collections.abc import Hashable, Iterable
from concurrent.futures import Future
from typing import Generic, TypeVar

from xpu_core._model.errors import BuildError, LimitError
from xpu_core._model.types import Build

Candidate = TypeVar("Candidate", bound=Hashable)

# Register pressure: predicted need over register file. Up to the first, a candidate is expected to fit. Up to the
# second it may, since spill sizes are rounded up, and it is tried if it is preferred to the one expected to fit.
_LIKELY, _POSSIBLE = 0.85, 1.3
_FAILED_BUILD_NEED = 16  # register files that a kernel is taken to need when its spills overflow the scratch space


class SpillSearch(abc.ABC, Generic[Candidate]):
    """Subclass it to say what the candidates are: register modes and warps, say, or block sizes."""

    def __init__(self, threshold_bytes: int, register_bytes: int) -> None:
        self._threshold_bytes, self._register_bytes = threshold_bytes, register_bytes
        #: The outcome of each trial, in order. The first is the kernel as written.
        self.tried: dict[Candidate, Build | BuildError | LimitError] = {}

    @abc.abstractmethod
    def candidates(self) -> Iterable[Candidate]:
        """The candidates that may still be tried. Among equally preferred ones, the earlier is tried first."""

    @abc.abstractmethod
    def start(self, candidate: Candidate) -> Future[Build]:
        """Start building a candidate, and return at once."""

    @abc.abstractmethod
    def registers(self, candidate: Candidate) -> int:
        """How many registers a thread of this candidate has."""

    @abc.abstractmethod
    def data_per_warp(self, candidate: Candidate) -> float | None:
        """How much a warp holds, in any unit. With None nothing is predicted, and candidates are tried one by one."""

    @abc.abstractmethod
    def preference(self, candidate: Candidate) -> float:
        """Of two candidates that fit, the one with the higher figure wins."""

    def is_fatal(self, candidate: Candidate, error: BuildError | LimitError) -> bool:
        """Whether a failed trial ends the search. By default, only if it is the first and no variant could cure it."""
        return not self.tried and not (isinstance(error, BuildError) and error.recoverable)

    def run(self, max_trials: int) -> None:
        """Build more candidates until none could be better. The caller must have built the first one already."""
        while batch := self._next_batch()[: max(max_trials - len(self.tried), 0)]:
            self.build(*batch)

    def build(self, *candidates: Candidate) -> None:
        """Build these candidates in parallel, and record each outcome in `tried`."""
        futures: dict[Candidate, Future[Build]] = {}
        for candidate in candidates:
            try:
                futures[candidate] = self.start(candidate)
            except LimitError as error:
                futures[candidate] = Future()
                futures[candidate].set_exception(error)
        for candidate, future in futures.items():
            try:
                self.tried[candidate] = future.result()
            except (BuildError, LimitError) as error:
                if self.is_fatal(candidate, error):
                    raise
                self.tried[candidate] = error

    def fits(self, candidate: Candidate) -> bool:
        """Whether it was built, with no spill beyond the threshold."""
        outcome = self.tried.get(candidate)
        return isinstance(outcome, Build) and outcome.spill_bytes <= self._threshold_bytes

    def is_ruled_out(self, candidate: Candidate) -> bool:
        """Whether a trial has spilled with no more data for each warp and no fewer registers."""
        data = self.data_per_warp(candidate)
        return data is not None and any(
            (self.data_per_warp(spilled) or 0) <= data and self.registers(spilled) >= self.registers(candidate)
            for spilled in self._spilled()
        )

    def best(self) -> Candidate | None:
        """The most preferred trial that fits, or else the one that spills least. None if none was built."""
        spills = {each: outcome.spill_bytes for each, outcome in self.tried.items() if isinstance(outcome, Build)}

        def rank(each: Candidate) -> tuple[float, ...]:
            excess = 0 if self.fits(each) else spills[each]
            return excess, -self.preference(each), spills[each], -(self.data_per_warp(each) or 0)

        return min(spills, key=rank, default=None)

    def _next_batch(self) -> list[Candidate]:
        to_beat = max((self.preference(each) for each in self.tried if self.fits(each)), default=None)
        untried = [each for each in self.candidates() if each not in self.tried and not self.is_ruled_out(each)]
        untried = [each for each in untried if to_beat is None or self.preference(each) > to_beat]
        untried.sort(key=lambda each: (-self.preference(each), -(self.data_per_warp(each) or 0)))
        likely = next((each for each in untried if self._pressure(each) <= _LIKELY), None)
        preferred = [each for each in untried if likely is None or self.preference(each) > self.preference(likely)]
        possible = [each for each in preferred if self._pressure(each) <= _POSSIBLE]
        optimistic = min(possible, key=lambda each: (-self.preference(each), self._pressure(each)), default=None)
        batch = [each for each in (optimistic, likely) if each is not None]
        return batch if batch or to_beat is not None else sorted(untried, key=self._pressure)[:1]

    def _spilled(self) -> list[Candidate]:
        """The trials that did not fit. Of failed builds only the first counts: a later one may have another cause."""
        known = [each for at, (each, outcome) in enumerate(self.tried.items()) if isinstance(outcome, Build) or not at]
        return [each for each in known if not self.fits(each)]

    def _pressure(self, candidate: Candidate) -> float:
        """Predicted need over the register file, going by the spilling trial that is most like the candidate."""
        data = self.data_per_warp(candidate)
        if data is None:
            return 0

        def distance(other: Candidate) -> tuple[float, int]:
            return abs(1 / (self.data_per_warp(other) or data) - 1 / data), -self.registers(other)

        seen = min(self._spilled() or list(self.tried)[:1], key=distance)
        outcome, file_bytes = self.tried[seen], self.registers(seen) * self._register_bytes
        need = file_bytes + outcome.spill_bytes if isinstance(outcome, Build) else file_bytes * _FAILED_BUILD_NEED
        return need * data / (self.data_per_warp(seen) or data) / (self.registers(candidate) * self._register_bytes)
