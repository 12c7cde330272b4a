"""Core's spill search over a kernel's tiles: Inductor's own, then lighter ones, then the larger register file."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import NamedTuple

from xpu_core import Build, Builder, BuildError, Config, LimitError, Policy, SpillSearch, Target
from xpu_core_inductor._tiles import Shape, Tile, lighter, per_warp

_NO_LIMIT = 1 << 10  # the candidates run out first
#: Triton's driver builds a kernel again in this mode if it spills, up to 3.8 only if it spills more than this.
_REBUILT_MODE, _SMALL_SPILL_BYTES = "256", 1000
_TIMED_SPILL_BYTES = 16  # Inductor's `spill_threshold`, which it holds against bytes on an Intel GPU


@dataclass(frozen=True)
class Choice:
    """The tiles to load. `note` is for the report, and `overfused` says that only a smaller kernel could fit."""

    tiles: Sequence[Tile]
    note: str = ""
    overfused: bool = False


class Candidate(NamedTuple):
    tile: Tile
    mode: str


class TileSearch(SpillSearch[Candidate]):
    """The runtime's policy then picks the register mode of the tile that is chosen here."""

    def __init__(
        self,
        name: str,
        shape: Shape,
        builder: Callable[[Tile], Builder],
        target: Target,
        config: Config,
        policy: Policy,
    ) -> None:
        super().__init__(config.spill_threshold_for(name), target.register_bytes)
        entry = config.for_kernel(name)
        self._shape, self._builder, self._target = shape, builder, target
        self._first_mode = entry.grf_mode or "default"
        self._last_mode = target.grf_modes[-1] if self._first_mode == "default" else self._first_mode
        self._may_change = shape.kind != "fixed" and policy.varies_warps
        self._warps_pinned = bool(entry.num_warps or entry.sub_group_size)
        self._tiles: list[Tile] = []

    def choose(self, offered: Sequence[Tile]) -> Choice:
        """The first of Inductor's tiles that does not spill; else the best that can be had."""
        if len(offered) == 1 and not self._may_change:
            return Choice(offered)
        self._tiles = [*offered, *self._lighter_than(min(offered, key=lambda tile: per_warp(tile, self._shape)))]
        own = [Candidate(tile, self._first_mode) for tile in offered]
        self.build(own[0])
        self.run(_NO_LIMIT)
        fitting = next(filter(self.fits, own), None)
        if fitting is None:
            return self._second_best(own)
        note = "" if fitting == own[0] else f"Inductor's first config ({offered[0]}) {self._outcome(own[0])}."
        return Choice([fitting.tile], note)

    def to_time(self, offered: Sequence[Tile], *, deterministic: bool) -> Choice:
        """All that plain Inductor might end with, and our own choice. So the fastest is no slower than Inductor's."""
        if not self._may_change:
            return Choice(offered)
        ours = self.choose(offered)
        own = [Candidate(tile, self._first_mode) for tile in offered]
        self._build_untried(own)
        rebuilt = {each: Candidate(each.tile, _REBUILT_MODE) for each in own if self._is_rebuilt(each)}
        self._build_untried(rebuilt.values())
        # Triton's versions differ on whether a small spill is worth the larger register file.
        stock = [each for each in own if each not in rebuilt or self._spill(each) <= _SMALL_SPILL_BYTES]
        stock += rebuilt.values()
        # Inductor times none that spills. If all do, it takes the first.
        kept = [each for each in stock if self.fits(each) or self._spill(each) <= _TIMED_SPILL_BYTES]
        kept = kept or [each for each in stock if each.tile == offered[0] and self._spill(each) < math.inf]
        tiles = [self._as_inductor_runs(each) for each in kept]
        if deterministic and len(offered) == 1:  # another config would sum in another order
            return Choice(tiles[-1:] or ours.tiles)
        tiles = list(dict.fromkeys([*ours.tiles, *tiles]))
        timed = f"{len(tiles)} configs are timed, and the fastest stays." if len(tiles) > 1 else ""
        return Choice(tiles, timed or ours.note)

    def candidates(self) -> list[Candidate]:
        """A tile gets the larger register file only after it has been tried without."""
        tried = sorted((each for each in self.tried if each.mode == self._first_mode), key=self._spill)
        roomier = [Candidate(each.tile, self._last_mode) for each in tried]
        return list(dict.fromkeys([*(Candidate(tile, self._first_mode) for tile in self._tiles), *roomier]))

    def start(self, candidate: Candidate) -> Future[Build]:
        return self._builder(candidate.tile).start(candidate.mode)

    def registers(self, candidate: Candidate) -> int:
        if candidate.mode.isdecimal():
            return int(candidate.mode)
        built = self.tried.get(candidate)
        if isinstance(built, Build) and built.registers:
            return built.registers
        may_grow = candidate.mode == "auto" or self._target.variable_registers
        return 256 if may_grow else int(self._target.grf_modes[0])

    def data_per_warp(self, candidate: Candidate) -> float | None:
        return per_warp(candidate.tile, self._shape) if self._may_change else None

    def preference(self, candidate: Candidate) -> float:
        return -self.candidates().index(candidate)

    def is_fatal(self, candidate: Candidate, error: BuildError | LimitError) -> bool:
        """Inductor passes over a template that does not build. If nothing does, loading the choice raises again."""
        return isinstance(error, BuildError) and (
            error.stopped or (self._shape.kind != "fixed" and not error.recoverable)
        )

    def _build_untried(self, candidates: Iterable[Candidate]) -> None:
        self.build(*(each for each in candidates if each not in self.tried))

    def _is_rebuilt(self, candidate: Candidate) -> bool:
        """Whether Triton's driver may build it again with more registers."""
        has_room = candidate.tile.num_warps <= self._target.max_warps(_REBUILT_MODE, candidate.tile.lanes)
        return candidate.mode == "default" and self._spill(candidate) > 0 and has_room

    def _as_inductor_runs(self, candidate: Candidate) -> Tile:
        """Its tile, with the mode fixed where a policy would change the mode or the warps."""
        is_small = self.registers(candidate) <= int(self._target.grf_modes[0])
        if candidate.mode == self._first_mode and self.fits(candidate) and (is_small or candidate.mode != "default"):
            return candidate.tile
        built = self.tried[candidate]
        assert isinstance(built, Build)
        return replace(candidate.tile, mode=built.mode)

    def _lighter_than(self, tile: Tile) -> list[Tile]:
        step = lighter(tile, self._shape, self._target, warps_pinned=self._warps_pinned) if self._may_change else None
        return [step, *self._lighter_than(step)] if step else []

    def _second_best(self, own: Sequence[Candidate]) -> Choice:
        best, least = self.best() or own[0], min(own, key=self._spill)
        if best.tile in (candidate.tile for candidate in own):
            note = f"Of Inductor's {len(own)} configs, this one spills least." if len(own) > 1 else ""
        else:
            note = f"Inductor's best config ({least.tile}) {self._outcome(least)}, so this one has {best.tile}."
        return Choice([best.tile], note, overfused=self._may_change and not self.fits(best))

    def _spill(self, candidate: Candidate) -> float:
        outcome = self.tried.get(candidate)
        return outcome.spill_bytes if isinstance(outcome, Build) else math.inf

    def _outcome(self, candidate: Candidate) -> str:
        spill = self._spill(candidate)
        return f"spills {spill} bytes" if spill < math.inf else "does not build"
