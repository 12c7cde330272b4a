"""Choosing among a kernel's candidate tiles by real spill reports, and making a better one where all of them spill."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xpu_core import Build, Builder, BuildError, Config, LimitError, Target
from xpu_core_inductor._tiles import Shape, Tile, lighter, per_warp


@dataclass(frozen=True)
class Choice:
    """The tiles to load. `note` is for the report, and `overfused` says that only a smaller kernel could fit."""

    tiles: Sequence[Tile]
    note: str = ""
    overfused: bool = False


class Search:
    """The trial builds of one kernel. The runtime's policy then picks the register mode of what is chosen here."""

    def __init__(
        self, name: str, shape: Shape, builder: Callable[[Tile], Builder], target: Target, config: Config
    ) -> None:
        entry = config.for_kernel(name)
        self._shape, self._builder, self._target = shape, builder, target
        own = entry.spill_threshold_bytes
        self._threshold = config.spill_threshold_bytes if own is None else own
        self._modes = (
            (entry.grf_mode,) if entry.grf_mode not in (None, "default") else ("default", target.grf_modes[-1])
        )
        self._may_change = shape.kind != "fixed" and (entry.policy or config.policy) != "spill"
        self._warps_pinned = bool(entry.num_warps or entry.sub_group_size)
        #: In the first mode. None is a build that failed for lack of room.
        self._tried: dict[Tile, Build | None] = {}

    def run(self, candidates: Sequence[Tile], wanted: int) -> Choice:
        """Up to `wanted` candidates that do not spill, in their order; else the best that can be had."""
        if len(candidates) == 1 and not self._may_change:
            return Choice(candidates)
        fitting: list[Tile] = []
        for tile in candidates:
            if len(fitting) < wanted and not self._doomed(tile) and self._fits(self._try(tile)):
                fitting.append(tile)
        if fitting:
            return Choice(fitting, self._passed_over(fitting, len(candidates)))
        start = min(self._tried, key=lambda tile: _spill(self._tried[tile]))
        tile, fits = self._lighten(start) if self._may_change else (start, False)
        if not fits:
            tile, fits = self._best_in_last_mode()
        if tile in candidates:
            note = f"Of Inductor's {len(candidates)} configs, this one spills least." if len(candidates) > 1 else ""
        else:
            note = f"Inductor's best config ({start}) {_outcome(self._tried[start])}, so this one has {tile}."
        return Choice([tile], note, overfused=self._may_change and not fits)

    def _doomed(self, tile: Tile) -> bool:
        """Whether a tile that gives a warp no more to hold has spilled already."""
        spilled = (other for other, build in self._tried.items() if not self._fits(build))
        return self._may_change and any(
            per_warp(other, self._shape) <= per_warp(tile, self._shape) for other in spilled
        )

    def _lighten(self, tile: Tile) -> tuple[Tile, bool]:
        while True:
            build, step = self._tried[tile], tile
            # A thread needs its register file plus its spill, and each halving should halve that.
            excess = build.spill_bytes / (build.registers * self._target.register_bytes) if build else 3
            for _ in range(math.ceil(math.log2(1 + excess))):
                step = lighter(step, self._shape, self._target, warps_pinned=self._warps_pinned) or step
                if step.lanes != tile.lanes or per_warp(step, self._shape) == step.lanes:
                    break
            if step == tile:
                return tile, False
            tile = step
            if self._fits(self._try(tile)):
                return tile, True

    def _best_in_last_mode(self) -> tuple[Tile, bool]:
        spills = {tile: _spill(build) for tile, build in self._tried.items()}
        for tile in sorted(spills, key=spills.__getitem__):
            build = self._build(tile, self._modes[-1])
            if self._fits(build):
                return tile, True
            spills[tile] = min(spills[tile], _spill(build))
            if build and self._may_change:
                break  # the others spill more
        return min(spills, key=spills.__getitem__), False

    def _try(self, tile: Tile) -> Build | None:
        self._tried[tile] = self._build(tile, self._modes[0])
        return self._tried[tile]

    def _build(self, tile: Tile, mode: str) -> Build | None:
        try:
            return self._builder(tile)(mode)
        except LimitError:
            return None
        except BuildError as error:
            is_incurable = error.crashed or str(error.stage).startswith("Triton")
            if error.stopped or (is_incurable and self._shape.kind != "fixed"):
                raise
            return None  # if nothing builds, loading the choice raises this again

    def _fits(self, build: Build | None) -> bool:
        return build is not None and build.spill_bytes <= self._threshold

    def _passed_over(self, fitting: Sequence[Tile], candidates: int) -> str:
        first = next(iter(self._tried))
        notes = [f"Inductor's first config ({first}) {_outcome(self._tried[first])}."] if first not in fitting else []
        if len(fitting) > 1:
            notes.append(f"{len(fitting)} of its {candidates} configs are timed, and the fastest stays.")
        return " ".join(notes)


def _spill(build: Build | None) -> float:
    return build.spill_bytes if build else math.inf


def _outcome(build: Build | None) -> str:
    return f"spills {build.spill_bytes} bytes" if build else "does not build"
