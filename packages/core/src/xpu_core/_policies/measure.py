"""The `measure` policy: time candidates on the device, and change the kernel only for a gain beyond the noise."""

from __future__ import annotations

import contextlib
import statistics

from xpu_core import Builder, Config, GrfChoice, Kernel, LimitError, Policy, Target, Variant, hookimpl
from xpu_core._policies import fit
from xpu_core._policies.common import try_build

_LEAST_GAIN = 0.02


@hookimpl
def xpu_policies() -> dict[str, Policy]:
    return {"measure": Policy(choose, timed=True)}


def choose(kernel: Kernel, target: Target, build: Builder, config: Config) -> GrfChoice:
    candidates = _candidates(kernel, target, build, config)
    samples = build.time(candidates)
    if isinstance(samples, str):
        fitted = fit.choose(kernel, target, build, config)
        return GrfChoice(
            fitted.mode, f"not timed, as {samples}; {fitted.reason}", fitted.num_warps, fitted.sub_group_size
        )
    medians = [statistics.median(times) for times in samples]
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


def _candidates(kernel: Kernel, target: Target, build: Builder, config: Config) -> list[Variant]:
    """The variants to time: as written, those that `fit` tries, and their neighbours, up to `max_trials` in all."""
    search = fit.VariantSearch(kernel, target, build, config)
    start, fitted = search.as_written, search.fit()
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
    return [variant for variant in wanted if try_build(build, *variant)]
