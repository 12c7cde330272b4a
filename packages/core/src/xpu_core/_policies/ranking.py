"""The built-in ranking of an autotuned kernel's configs.

It orders them by a model of their cost, with no build. Where the first is to run untimed, it is then built and its
machine code is read. While that shows a spill, or a matrix engine left idle, another config is built too.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from xpu_core import BuildError, Candidate, Config, Kernel, LimitError, Rank, Target, Workload, hookimpl
from xpu_core._policies.cost import Machine, cost, moved_bytes, needed_bytes, operations, predict

#: The most configs that are built to find the first. `max_trials` may lower it.
_MAX_BUILT = 3
#: After a spill, the next config that is tried must hold at most this share of the data in each warp.
_LIGHTER = 0.8


@hookimpl
def xpu_rank_configs(
    kernel: Kernel, target: Target, candidates: Sequence[Candidate], timed: bool, config: Config
) -> list[Rank]:
    estimates = [_Estimate(each, workload, target) for each in candidates if (workload := each.workload)]
    estimates.sort(key=_Estimate.order)
    if not timed and target.is_gpu:
        _build_leaders(estimates, config.spill_threshold_for(kernel.name), min(config.max_trials, _MAX_BUILT))
        estimates.sort(key=_Estimate.order)
    unknown = [Rank(each, "its work cannot be estimated") for each in candidates if not each.workload]
    return [*(Rank(each.candidate, each.reasons()) for each in estimates), *unknown]


class _Estimate:
    def __init__(self, candidate: Candidate, workload: Workload, target: Target) -> None:
        self.candidate, self._workload, self._target = candidate, workload, target
        self.predicted = self.machine = predict(workload, candidate.num_warps, candidate.grf_mode, target)
        self.need = needed_bytes(workload, candidate.num_warps)
        self.is_built = self.has_failed = False

    def order(self) -> tuple[bool, bool, bool, float, bool]:
        """Lowest first. A build ranks before a prediction, and a spill in a loop is paid in every turn.

        Of configs that are otherwise equal, one with a single stage comes last: it fetches no operand ahead.
        """
        waits = bool(self._workload.products and self._workload.turns) and self.candidate.values.get("num_stages") == 1
        total = cost(self._workload, self.candidate.programs, self.machine, self._target)
        return self.has_failed, not self.is_built, self.machine.spills_in_loop, total, waits

    def build(self) -> None:
        """Put what the build shows in the place of the prediction."""
        try:
            build = self.candidate.build()
        except (BuildError, LimitError):
            self.has_failed = True
            return
        self.is_built = True
        self.machine = replace(
            self.predicted,
            num_warps=build.num_warps,
            registers=build.registers,
            spill_bytes=build.spill_bytes,
            spills_in_loop=bool(build.spill_bytes and self._workload.turns),
            occupancy=build.occupancy,
        )
        if profile := self.candidate.profile():
            self.machine = replace(
                self.machine,
                spills_in_loop=any(each.kind == "spill" and each.in_loop for each in profile.findings),
                uses_matrix_engine="dpas" in profile.counts,
                uses_block_io="block_load" in profile.counts or "block_store" in profile.counts,
                access_bytes=profile.load_width or self.machine.access_bytes,
            )

    def reasons(self) -> str:
        if self.has_failed:
            return "does not build"
        parts = [*(_describe(self.machine, self.is_built) if self._target.is_gpu else ())]
        if self._workload.products and self._target.is_gpu:
            parts.append("matrix engine" if self.machine.uses_matrix_engine else "no matrix engine")
        intensity = operations(self._workload) / max(moved_bytes(self._workload), 1)
        parts += [f"{intensity:.3g} operations a byte", f"{self.candidate.programs} programs"]
        return f"{'built' if self.is_built else 'predicted'}: {', '.join(parts)}"


def _build_leaders(estimates: Sequence[_Estimate], threshold_bytes: int, budget: int) -> None:
    most_bytes = math.inf
    for estimate in estimates:
        if estimate.need > most_bytes:
            continue
        estimate.build()
        if estimate.has_failed:
            continue
        budget -= 1
        machine = estimate.machine
        if machine.spill_bytes > threshold_bytes:
            most_bytes = estimate.need * _LIGHTER
        elif machine.uses_matrix_engine or not estimate.predicted.uses_matrix_engine:
            return
        if not budget:
            return


def _describe(machine: Machine, is_built: bool) -> list[str]:
    spill = "spills" + f" {machine.spill_bytes} bytes" * is_built + " in a loop" * machine.spills_in_loop
    parts = [spill if machine.spill_bytes else "no spill", f"{machine.occupancy:.0%} occupancy"]
    if machine.uses_block_io:
        return [*parts, "block IO"]
    return [*parts, f"loads {machine.access_bytes} bytes wide"] if is_built else parts
