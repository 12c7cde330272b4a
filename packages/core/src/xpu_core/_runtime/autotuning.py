"""Chooses among the configs of a `@triton.autotune` kernel: a tuning file, the cache, then timing or the ranking."""

from __future__ import annotations

import contextlib
import logging
import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import Any, NamedTuple

from xpu_core._backends.protocol import Services
from xpu_core._build.keys import key_of
from xpu_core._model.configs import Workload
from xpu_core._model.errors import BuildError, LimitError
from xpu_core._model.types import Device
from xpu_core._report.autotune import AutotuneReport, ConfigReport
from xpu_core._runtime.candidates import ConfigCandidate
from xpu_core._runtime.pipeline import Pipeline
from xpu_core._select.race import Race
from xpu_core._select.tuning import Tuning
from xpu_core._triton.autotune import CHOSEN, PASSED_OVER, Round, Timing, milliseconds, with_timings_from

_log = logging.getLogger("xpu_core")
#: Candidates in the order of their ranks, each with the ranking's reasons.
Ranking = dict[ConfigCandidate, str]


class Host(NamedTuple):
    """What autotuning needs of its runtime."""

    services: Services
    tuning: Tuning
    current_device: Callable[[], Device]
    #: Changes with all that a build depends on, apart from the kernel and the target.
    cache_key: Callable[[], object]
    #: From what `triton.compile` would be given to the pipeline that it will take up, if there is one.
    pipeline_ahead: Callable[[Any, Mapping[str, Any]], Pipeline | None]
    #: Entered around builds, so that Ctrl-C stops them.
    compiling: Callable[[], contextlib.AbstractContextManager[None]]
    announce: Callable[[AutotuneReport], None]


class Autotuning:
    """A runtime's answers to Triton's autotuners."""

    def __init__(self, host: Host) -> None:
        self._host, self._services, self._config = host, host.services, host.services.config
        setting = self._config.autotune
        # `first` and `all` are for runs with no GPU. A project that sets one of them still gets timing on its card.
        self._setting = setting if setting == "best" or not host.current_device().target.is_gpu else None
        #: The keys that each autotuner has asked about. It asks again only if its owner has cleared its choices.
        self._asked: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()

    def attached(self) -> contextlib.AbstractContextManager[None]:
        return with_timings_from(self._timings, choices_apart=self._setting is not None)

    def _timings(self, round_: Round) -> Sequence[Timing]:
        candidates = _Candidates(round_, self._host)
        if self._setting == "first" or not candidates.get(0):
            return self._one_by_one(round_)
        with self._host.compiling():
            if self._setting == "all":
                return self._run_each(round_, candidates)
            return self._choose(round_, candidates)

    def _one_by_one(self, round_: Round) -> list[Timing]:
        """For `first`, and for a kernel whose builds cannot be started ahead of Triton's own calls."""
        indices = range(len(round_.labels))
        if self._setting in (None, "all"):
            return [round_.run_once(index) if self._setting else round_.time(index) for index in indices]
        if self._setting == "best":
            name = round_.tuner.base_fn.__name__
            self._services.note(f"The configs of {name} cannot be ranked, so the first that builds was run.")
        return _only(round_, next(filter(round_.builds, indices), None))

    def _run_each(self, round_: Round, candidates: _Candidates) -> list[Timing]:
        if not (everyone := candidates.all()):
            return self._one_by_one(round_)
        with self._building(everyone) as futures:
            return [round_.run_once(future.result().index) for future in futures]

    def _choose(self, round_: Round, candidates: _Candidates) -> list[Timing]:
        first, config, cache = candidates.get(0), self._config, self._services.cache
        assert first is not None
        key, blank = self._cache_key(round_, first), self._blank_record(round_, first)
        asked = self._asked.setdefault(round_.tuner, set())
        # A check must see every config that a cold run would time.
        wants_times = key in asked or (self._setting is None and (config.retune or bool(config.check)))
        asked.add(key)

        winner, notes = self._host.tuning.winner(blank, round_.labels, may_be_ranked=bool(self._setting))
        for note in notes:
            self._services.note(note)
        if winner and round_.builds(index := round_.labels.index(winner.config)):
            found = {"winner": winner.config, "decided_by": "tuning file", "timed_on_target": winner.timed}
            self._host.announce(blank.model_copy(update=found))
            return _only(round_, index)
        if not wants_times and (entry := cache.get("winner", key)) and round_.builds(entry[0]["index"]):
            kept = AutotuneReport.model_validate(entry[0]["record"])
            self._host.announce(kept.model_copy(update={"cached": True, "location": blank.location}))
            return entry[0]["timings"]  # type: ignore[no-any-return]

        if not (everyone := candidates.all()):
            return self._one_by_one(round_)
        ranking = self._rank(everyone)
        timings, rows = self._by_ranking(round_, ranking) if self._setting else self._by_timing(round_, ranking)
        index = min(range(len(timings)), key=timings.__getitem__)  # as Triton will
        if math.isfinite(milliseconds(timings[index])) and (self._setting or not round_.is_warmup):
            record = blank.model_copy(update={"winner": round_.labels[index], "configs": rows})
            self._host.announce(record)
            if not any(each.pipeline.trials[0].interrupted for each in everyone):
                plain = [list(map(float, each)) if isinstance(each, Sequence) else [float(each)] for each in timings]
                cache.put("winner", key, ({"index": index, "timings": plain, "record": record.model_dump()}, b""))
        return timings

    def _rank(self, candidates: Sequence[ConfigCandidate]) -> Ranking:
        trials = candidates[0].pipeline.trials[0]
        ranks = self._services.plugins.rank_configs(
            trials.source.kernel, trials.target, candidates, not self._setting, self._config
        )
        ranking: dict[Any, str] = {rank.candidate: str(rank.reasons) for rank in ranks}
        return ranking | {each: "not ranked" for each in candidates if each not in ranking}

    def _by_ranking(self, round_: Round, ranking: Ranking) -> tuple[list[Timing], tuple[ConfigReport, ...]]:
        winner = None
        for candidate in ranking:
            with contextlib.suppress(BuildError, LimitError):
                candidate.build()
            if round_.builds(candidate.index):
                winner = candidate.index
                break
        return _only(round_, winner), tuple(each.report(rank, ranking[each]) for rank, each in enumerate(ranking, 1))

    def _by_timing(self, round_: Round, ranking: Ranking) -> tuple[list[Timing], tuple[ConfigReport, ...]]:
        #: For each candidate, the one that is timed in its place.
        stand_ins: dict[ConfigCandidate, ConfigCandidate] = {}
        by_launch: dict[Hashable, ConfigCandidate] = {}
        race = Race(round_)
        with self._building(_twins_last(ranking)) as futures:
            for future in as_completed(futures):
                candidate = future.result()
                stand_ins[candidate] = by_launch.setdefault(candidate.launch, candidate)
                if stand_ins[candidate] is candidate:
                    race.enter(candidate.index, during_builds=not all(each.done() for each in futures))
                else:
                    round_.builds(candidate.index)  # so that it is reported like the others
        times = race.finish()

        ranks, rows = {each: rank for rank, each in enumerate(ranking, 1)}, []
        for candidate, reasons in ranking.items():
            timed = stand_ins[candidate]
            time_ms = milliseconds(times[timed.index])
            figures = {
                "time_ms": time_ms if math.isfinite(time_ms) else None,
                "same_as": None if timed is candidate else ranks[timed],
            }
            rows.append(candidate.report(ranks[candidate], reasons).model_copy(update=figures))
        return [times[stand_ins[each].index] for each in sorted(ranking, key=lambda each: each.index)], tuple(rows)

    @contextlib.contextmanager
    def _building(self, candidates: Sequence[ConfigCandidate]) -> Iterator[list[Future[ConfigCandidate]]]:
        """Build and load them in this order. The threads mostly wait for workers; one more runs Triton's front end."""
        pool = ThreadPoolExecutor(self._config.workers + 1, "xpu-core-autotune")
        try:
            yield [pool.submit(_prepare, candidate) for candidate in candidates]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _cache_key(self, round_: Round, first: ConfigCandidate) -> str:
        """Finer than Triton's own key, as it outlives the process: a grid of another magnitude is tuned again."""
        device, plugins, trials = self._host.current_device(), self._services.plugins, first.pipeline.trials[0]
        if self._setting:
            judge = plugins.key_of(plugins.implementing("xpu_rank_configs"), self._config)
        else:
            judge = round_.timer
        where = self._host.cache_key(), device.description, device.simulated
        what = trials.source.key, trials.target, round_.key, round_.labels, (first.programs.bit_length() + 1) // 2
        return key_of(where, what, self._setting, judge)

    def _blank_record(self, round_: Round, first: ConfigCandidate) -> AutotuneReport:
        trials, device = first.pipeline.trials[0], self._host.current_device()
        really_runs = trials.target == device.target and not device.simulated and not self._config.build_only
        return AutotuneReport(
            name=trials.source.kernel.name,
            location=trials.source.kernel.location,
            key=round_.key,
            target=trials.target.name,
            winner="",
            decided_by="ranking" if self._setting else "timing",
            timed_on_target=really_runs and not self._setting,
            code=round_.code,
            compiler=trials.target.compiler_version,
        )


class _Candidates:
    """Made on demand, as a winner that is already known needs only the first."""

    def __init__(self, round_: Round, host: Host) -> None:
        self._round, self._host = round_, host
        self._made: dict[int, ConfigCandidate | None] = {}
        self._workloads: dict[Hashable, Workload | None] = {}

    def get(self, index: int) -> ConfigCandidate | None:
        """None if the config cannot be built ahead of Triton's own call."""
        if index not in self._made:
            self._made[index] = self._make(index) if self._round.is_readable else None
        return self._made[index]

    def all(self) -> list[ConfigCandidate]:
        """Every config, or else none."""
        made = [self.get(index) for index in range(len(self._round.labels))]
        return [each for each in made if each] if all(made) else []

    def _make(self, index: int) -> ConfigCandidate | None:
        try:
            call = self._round.call(index)
            pipeline = self._host.pipeline_ahead(call.src, call.options)
        except Exception as error:  # Triton's own call will raise it, or pass over the config
            _log.debug("The config %s cannot be built ahead: %r", self._round.labels[index], error)
            return None
        return ConfigCandidate(self._round, index, call, pipeline, self._workloads) if pipeline else None


def _twins_last(candidates: Ranking) -> list[ConfigCandidate]:
    """Put off a config that differs from an earlier one only in its stages, so that it can reuse that one's work."""
    firsts: dict[str, ConfigCandidate] = {}
    for each in candidates:
        firsts.setdefault(repr({**each.values, "num_stages": None}), each)
    return [*firsts.values(), *(each for each in candidates if each not in firsts.values())]


def _prepare(candidate: ConfigCandidate) -> ConfigCandidate:
    candidate.pipeline.prepare()
    with contextlib.suppress(Exception):  # Triton's own call raises it again
        candidate.build()
    return candidate


def _only(round_: Round, winner: int | None) -> list[Timing]:
    return [CHOSEN if index == winner else PASSED_OVER for index in range(len(round_.labels))]
