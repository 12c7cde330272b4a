"""The `spill` policy: take the next larger register mode while the kernel spills, and keep it only if it is better."""

from __future__ import annotations

from xpu_core import Build, Builder, BuildError, Config, GrfChoice, Kernel, Policy, Target, hookimpl
from xpu_core._policies.common import is_likely_to_spill, spills, try_build


@hookimpl
def xpu_policies() -> dict[str, Policy]:
    return {"spill": Policy(choose, varies_warps=False)}


def choose(kernel: Kernel, target: Target, build: Builder, config: Config) -> GrfChoice:
    threshold = config.spill_threshold_for(kernel.name)
    start = build.variant("default")
    larger = [mode for mode in target.grf_modes[1:] if kernel.num_warps <= target.max_warps(mode, 16)]
    if target.modes_are_caps:
        larger = []
    if larger and is_likely_to_spill(kernel, target, build, config):
        for mode in (start.mode, larger[0]):  # build both at once
            build.start(mode)

    best = first = _as_written(build, start.mode)
    story = [f"{spills(first)} at {first.registers if isinstance(first, Build) else start.mode} registers"]
    for mode in larger:
        if not isinstance(best, BuildError) and best.spill_bytes <= threshold:
            break
        if not isinstance(best, BuildError) and best.registers >= int(mode):
            continue  # the compiler has taken that many by itself
        trial = try_build(build, mode)
        if trial is None:
            story.append(f"fails to build at {mode}")
        elif isinstance(best, BuildError) or trial.spill_bytes < best.spill_bytes:
            best = trial
            story.append(f"{spills(trial)} at {mode}")
        else:
            story.append(f"is no better at {mode}")
    if isinstance(best, BuildError):
        raise best
    if 0 < best.spill_bytes <= threshold:
        story.append(f"within the threshold of {threshold}")
    elif best.spill_bytes and not larger and not target.modes_are_caps:
        story.append(f"{kernel.num_warps} warps allow no more registers")
    return GrfChoice(best.mode, ", ".join(story))


def _as_written(build: Builder, mode: str) -> Build | BuildError:
    """The first build, or a failure that more registers might cure. Any other failure is raised."""
    try:
        return build(mode)
    except BuildError as error:
        if not error.recoverable:
            raise
        return error
