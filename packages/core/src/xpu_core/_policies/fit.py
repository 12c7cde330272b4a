"""The `fit` policy: search modes, warps and lanes for no spills at the best occupancy, else for the least spill.

A program's data is shared among its warps, so twice the warps need about half the registers each. A trial that spills
shows what a thread needs, its register file plus its spill, and from that the need of each other variant is predicted.
"""

from __future__ import annotations

from collections.abc import Iterator

from xpu_core._config.model import Config
from xpu_core._errors import BuildError
from xpu_core._hookspecs import hookimpl
from xpu_core._policies.common import first_build, later_build, spills, threshold_bytes
from xpu_core._targets import Target
from xpu_core._trials import Trials
from xpu_core._types import Build, GrfChoice, Kernel
from xpu_core._variants import Variant

# Predicted need over register file. Up to the first, a variant is expected to fit. Up to the second it may, since
# spill sizes are rounded up, and it is tried if it would give more occupancy than the one expected to fit.
_LIKELY, _POSSIBLE = 0.85, 1.3
_FAILED_BUILD_NEED = 16  # register files that a kernel is taken to need when its spills overflow the scratch space


class Search:
    """The trials of one kernel, and the choice of the next ones."""

    def __init__(self, kernel: Kernel, target: Target, build: Trials, config: Config) -> None:
        self._kernel, self._target, self._build = kernel, target, build
        self._threshold = threshold_bytes(kernel, config)
        self._budget = config.max_trials
        self.start = build.variant(kernel.grf_mode)
        self.first = first_build(build, self.start.mode)
        self.tried: dict[Variant, Build | None] = {
            self.start: None if isinstance(self.first, BuildError) else self.first
        }

    def run(self) -> Variant:
        while batch := self._next_batch()[: self._budget - len(self.tried)]:
            for variant in batch:
                self._build.start(*variant)
            self.tried |= {variant: later_build(self._build, *variant) for variant in batch}
        best = self._best()
        # With the warps settled, the compiler may need fewer registers than the fixed mode gives.
        if self._sized_by_compiler and len(self.tried) < self._budget:
            sized = self._build.variant("auto", *best[1:])
            self.tried[sized] = later_build(self._build, *sized)
        return self._best()

    @property
    def _sized_by_compiler(self) -> bool:
        return self._target.variable_registers and self._kernel.grf_mode == "default"

    def _best(self) -> Variant:
        built = {variant: build for variant, build in self.tried.items() if build}
        if not built:
            assert isinstance(self.first, BuildError)
            raise self.first
        return min(
            built, key=lambda v: (self._excess(built[v]), -built[v].occupancy, built[v].spill_bytes, v.num_warps)
        )

    def _excess(self, build: Build) -> int:
        return build.spill_bytes if build.spill_bytes > self._threshold else 0

    def _next_batch(self) -> list[Variant]:
        fitting = [build.occupancy for build in self.tried.values() if build and not self._excess(build)]
        if fitting and len(self.tried) == 1 and not self._oversized():
            return []
        open_ = [v for v in self.variants() if v not in self.tried and self._occupancy(v) > max(fitting, default=-1)]
        open_ = [v for v in open_ if not any(self._rules_out(spilled, v) for spilled in self._spilled())]
        open_.sort(key=lambda v: (-self._occupancy(v), v.num_warps))
        likely = next((v for v in open_ if self._load(v) <= _LIKELY), None)
        better = [v for v in open_ if not likely or self._occupancy(v) > self._occupancy(likely)]
        possible = [v for v in better if self._load(v) <= _POSSIBLE]
        bold = min(possible, key=lambda v: (-self._occupancy(v), self._load(v)), default=None)
        if likely or bold or fitting:
            return [variant for variant in (bold, likely) if variant]
        return sorted(open_, key=self._load)[:1]

    def variants(self) -> Iterator[Variant]:
        """Every legal variant with at least the kernel's own warps. Lanes are halved only to make room for warps."""
        target, start = self._target, self.start
        own_lanes = self.first.sub_group_size if isinstance(self.first, Build) else start.sub_group_size
        narrower = [lanes for lanes in target.sub_group_sizes if 16 <= lanes < own_lanes]
        modes = target.grf_modes if self._kernel.grf_mode == "default" else (start.mode,)
        for mode in modes:
            limit_mode = mode if mode != "auto" else "256" if target.kind == "intel" else target.grf_modes[0]
            num_warps = start.num_warps
            while True:
                if num_warps <= target.max_warps(limit_mode, own_lanes):
                    yield Variant(mode, num_warps, start.sub_group_size)
                elif narrower and num_warps <= target.max_warps(limit_mode, narrower[-1]):
                    yield Variant(mode, num_warps, narrower[-1])
                else:
                    break
                if self._build.warps_pinned:
                    break
                num_warps *= 2

    def _oversized(self) -> bool:
        """Whether the compiler avoided a spill by taking more registers than the smallest fixed mode has."""
        first = self.first
        return self._sized_by_compiler and isinstance(first, Build) and first.registers > int(self._target.grf_modes[0])

    def _spilled(self) -> list[Variant]:
        return [variant for variant, build in self.tried.items() if not build or self._excess(build)]

    def _rules_out(self, spilled: Variant, other: Variant) -> bool:
        if self.tried[spilled] is None and spilled != self.start:
            return False  # it may have failed for another reason than registers
        return other.num_warps <= spilled.num_warps and self._registers(other) <= self._registers(spilled)

    def _registers(self, variant: Variant) -> int:
        if variant.mode != "auto":
            return int(variant.mode)
        build = self.tried.get(variant) or self.tried[self.start]
        return build.registers if build else int(self._target.grf_modes[-1])

    def _occupancy(self, variant: Variant) -> float:
        local_bytes = self.first.program.local_memory_bytes if isinstance(self.first, Build) else 0
        return self._target.occupancy(self._registers(variant), variant.num_warps, local_bytes)

    def _load(self, variant: Variant) -> float:
        """Predicted need over the register file, going by the spilling trial that is nearest in warps."""
        known = [v for v in self._spilled() if self.tried[v] or v == self.start] or [self.start]
        seen = min(known, key=lambda v: (abs(v.num_warps - variant.num_warps), -self._registers(v)))
        build, file_bytes = self.tried[seen], self._registers(seen) * self._target.register_bytes
        need = file_bytes + build.spill_bytes if build else file_bytes * _FAILED_BUILD_NEED
        return need * seen.num_warps / variant.num_warps / (self._registers(variant) * self._target.register_bytes)


@hookimpl
def xpu_select_grf(kernel: Kernel, target: Target, build: Trials, config: Config) -> GrfChoice:
    search = Search(kernel, target, build, config)
    best = search.run()
    reason = f"{spills(search.first)} as written"
    if search.start.mode == "auto" and target.variable_registers and isinstance(search.first, Build):
        reason += f" ({search.first.registers} registers)"
    if best != search.start:
        shown = best._replace(mode=str(build(*best).registers)) if target.variable_registers else best
        reason += f", {spills(build(*best))} with {shown}"
    elif len(search.tried) > 1:
        reason += ", and no other variant was better"
    if build(*best).spill_bytes > threshold_bytes(kernel, config) and build.warps_pinned:
        reason += f"; its warps stay, as {build.warps_pinned}"
    return GrfChoice(best.mode, reason, best.num_warps, best.sub_group_size)
