"""The `fit` policy: search modes, warps and lanes for no spills at the best occupancy, else for the least spill.

A program's data is shared among its warps, so twice the warps need about half the registers each.
A spill that lies outside loops counts as less than any that does not.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future

from xpu_core import (
    Build,
    Builder,
    Config,
    GrfChoice,
    Kernel,
    LimitError,
    Policy,
    SpillSearch,
    Target,
    Variant,
    hookimpl,
)
from xpu_core._policies.common import is_likely_to_spill, spills


@hookimpl
def xpu_policies() -> dict[str, Policy]:
    return {"fit": Policy(choose)}


def choose(kernel: Kernel, target: Target, build: Builder, config: Config) -> GrfChoice:
    search = VariantSearch(kernel, target, build, config)
    best = search.fit()
    reason = f"{spills(search.first)} as written"
    if search.as_written.mode == "auto" and target.variable_registers and isinstance(search.first, Build):
        reason += f" ({search.first.registers} registers)"
    if best != search.as_written:
        shown = best._replace(mode=str(build(*best).registers)) if target.variable_registers else best
        reason += f", {spills(build(*best))} with {shown}"
    elif len(search.tried) > 1:
        reason += ", and no other variant was better"
    if best != search.best():
        reason += "; a smaller spill lay in a loop"
    if not search.fits(best) and build.warps_pinned:
        reason += f"; its warps stay, as {build.warps_pinned}"
    return GrfChoice(best.mode, reason, best.num_warps, best.sub_group_size)


class VariantSearch(SpillSearch[Variant]):
    """The spill search over a kernel's variants. Of two that fit, it prefers the one with the higher occupancy."""

    def __init__(self, kernel: Kernel, target: Target, build: Builder, config: Config) -> None:
        super().__init__(config.spill_threshold_for(kernel.name), target.register_bytes)
        self._kernel, self._target, self._builder, self._max_trials = kernel, target, build, config.max_trials
        self._sized_by_compiler = target.variable_registers and kernel.grf_mode == "default"
        self.as_written = build.variant(kernel.grf_mode)
        if kernel.grf_mode == "default" and is_likely_to_spill(kernel, target, build, config) and build.warps_pinned:
            with contextlib.suppress(LimitError):  # more registers are the only cure, so that build starts at once
                build.start(self.as_written.mode)
                build.start(target.grf_modes[-1])
        self.build(self.as_written)
        self.first = self.tried[self.as_written]

    def fit(self) -> Variant:
        if not self.fits(self.as_written) or self._is_oversized():
            self.run(self._max_trials)
        best = self.best()
        if best is None:
            assert isinstance(self.first, Exception)
            raise self.first
        # With the warps settled, the compiler may need fewer registers than the fixed mode gives.
        if self._sized_by_compiler and len(self.tried) < self._max_trials:
            self.build(self._builder.variant("auto", *best[1:]))
        best = self.best() or best
        return best if self.fits(best) else self._outside_loops(best)

    def _outside_loops(self, least: Variant) -> Variant:
        """A spill in a loop is paid in every turn, so any variant that has none there is preferred."""
        sizes = {each: built.spill_bytes for each, built in self.tried.items() if isinstance(built, Build)}
        others = sorted(sizes.keys() - {least}, key=lambda each: (sizes[each], -self.preference(each), each))
        if not others or not self._builder.spills_in_loop(least):
            return least
        return next((each for each in others if self._builder.spills_in_loop(each) is False), least)

    def candidates(self) -> Iterator[Variant]:
        """Every legal variant with at least the kernel's own warps. Lanes are halved only to make room for warps."""
        target, own = self._target, self.as_written
        own_lanes = self.first.sub_group_size if isinstance(self.first, Build) else own.sub_group_size
        narrower = [lanes for lanes in target.sub_group_sizes if 16 <= lanes < own_lanes]
        for mode in target.grf_modes if self._kernel.grf_mode == "default" else (own.mode,):
            num_warps = own.num_warps
            while True:
                if num_warps <= target.max_warps(mode, own_lanes):
                    yield Variant(mode, num_warps, own.sub_group_size)
                elif narrower and num_warps <= target.max_warps(mode, narrower[-1]):
                    yield Variant(mode, num_warps, narrower[-1])
                else:
                    break
                if self._builder.warps_pinned:
                    break
                num_warps *= 2

    def start(self, candidate: Variant) -> Future[Build]:
        return self._builder.start(*candidate)

    def registers(self, candidate: Variant) -> int:
        if candidate.mode != "auto":
            return int(candidate.mode)
        builds = (each for each in (self.tried.get(candidate), self.first) if isinstance(each, Build))
        return next((build.registers for build in builds), int(self._target.grf_modes[-1]))

    def data_per_warp(self, candidate: Variant) -> float:
        return 1 / candidate.num_warps

    def preference(self, candidate: Variant) -> float:
        if isinstance(built := self.tried.get(candidate), Build):
            return built.occupancy
        local_bytes = self.first.program.local_memory_bytes if isinstance(self.first, Build) else 0
        return self._target.occupancy(self.registers(candidate), candidate.num_warps, local_bytes)

    def _is_oversized(self) -> bool:
        """Whether the compiler avoided a spill by taking more registers than the smallest fixed mode has."""
        return self._sized_by_compiler and self.registers(self.as_written) > int(self._target.grf_modes[0])
