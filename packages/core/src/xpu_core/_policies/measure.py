"""The `measure` policy: time candidates on the device, and change the kernel only for a gain beyond the noise."""

from __future__ import annotations

import contextlib
import statistics

from xpu_core._config.model import Config
from xpu_core._errors import LimitError, XpuCoreError
from xpu_core._hookspecs import hookimpl
from xpu_core._policies import fit
from xpu_core._policies.common import later_build
from xpu_core._targets import Target
from xpu_core._trials import Trials
from xpu_core._types import GrfChoice, Kernel
from xpu_core._variants import Variant

_LEAST_GAIN = 0.02


class NeedsLaunchError(XpuCoreError):
    """The decision waits for the kernel's first launch, which has the arguments to time it on."""


@hookimpl
def xpu_select_grf(kernel: Kernel, target: Target, build: Trials, config: Config) -> GrfChoice:
    if build.timer is None:
        raise NeedsLaunchError
    candidates = _candidates(kernel, target, build, config)
    artifacts = [build.artifact(variant) for variant in candidates]
    samples = artifacts[0].lowered.unrepeatable or build.timer(artifacts)
    if isinstance(samples, str):
        fitted = fit.xpu_select_grf(kernel, target, build, config)
        return GrfChoice(
            fitted.mode, f"not timed, as {samples}; {fitted.reason}", fitted.num_warps, fitted.sub_group_size
        )
    medians = [statistics.median(times) for times in samples]
    build.times_ms.update(zip(candidates, medians, strict=True))
    index = fastest_beyond_noise(samples)
    best = candidates[index]
    if index:
        reason = f"takes {medians[index]:.4g} ms with {best}, against {medians[0]:.4g} ms with {candidates[0]}"
    else:
        reason = f"takes {medians[0]:.4g} ms, and none of {len(candidates) - 1} other variants was clearly faster"
    return GrfChoice(best.mode, reason, best.num_warps, best.sub_group_size)


def fastest_beyond_noise(samples: list[list[float]]) -> int:
    """The index of the fastest whose slow quartile beats the first one's fast quartile by a margin, else 0."""
    quartiles = [statistics.quantiles(times, n=4) for times in samples]
    clear = [index for index, (*_, slow) in enumerate(quartiles) if slow < quartiles[0][0] * (1 - _LEAST_GAIN)]
    return min(clear, key=lambda index: quartiles[index][1], default=0)


def _candidates(kernel: Kernel, target: Target, build: Trials, config: Config) -> list[Variant]:
    """The kernel as written, what `fit` tries, then their neighbours, as far as they build and the budget goes."""
    search = fit.Search(kernel, target, build, config)
    start, fitted = search.start, search.run()
    wanted = [start, fitted, *search.tried]
    neighbours = []
    if not build.warps_pinned:
        neighbours += [start._replace(num_warps=start.num_warps * 2), fitted._replace(num_warps=fitted.num_warps * 2)]
    if kernel.grf_mode == "default":
        neighbours += [fitted._replace(mode=mode) for mode in reversed(target.grf_modes)]
    if not build.warps_pinned and start.num_warps > 1:
        neighbours.append(start._replace(num_warps=start.num_warps // 2))
    for neighbour in neighbours:
        with contextlib.suppress(LimitError):
            wanted.append(build.variant(*neighbour))
    wanted = list(dict.fromkeys(wanted))[: config.max_trials]
    for variant in wanted:
        build.start(*variant)
    return [variant for variant in wanted if later_build(build, *variant)]
