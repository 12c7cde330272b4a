"""The `spill` policy: take the next larger register mode while the kernel spills, and keep it only if it is better."""

from __future__ import annotations

from xpu_core._config.model import Config
from xpu_core._errors import BuildError
from xpu_core._hookspecs import hookimpl
from xpu_core._policies.common import first_build, later_build, spills, threshold_bytes
from xpu_core._targets import Target
from xpu_core._trials import Trials
from xpu_core._types import Build, GrfChoice, Kernel

_SURE_TO_SPILL = 2  # register files of live data; the estimate runs high, and kernels at 1.6 have fitted


@hookimpl
def xpu_select_grf(kernel: Kernel, target: Target, build: Trials, config: Config) -> GrfChoice:
    threshold = threshold_bytes(kernel, config)
    start = build.variant("default")
    larger = [mode for mode in target.grf_modes[1:] if kernel.num_warps <= target.max_warps(mode, 16)]
    if target.kind == "cuda":
        larger = []  # its compiler already takes the registers that it needs
    if larger and config.workers > 1 and start.mode != "auto":
        held_bytes = build.lowered(start).live_bytes // kernel.num_warps
        if held_bytes >= _SURE_TO_SPILL * int(start.mode) * target.register_bytes + threshold:
            for mode in (start.mode, larger[0]):  # build both at once
                build.start(mode)

    best = first = first_build(build, start.mode)
    story = [f"{spills(first)} at {first.registers if isinstance(first, Build) else start.mode} registers"]
    for mode in larger:
        if not isinstance(best, BuildError) and best.spill_bytes <= threshold:
            break
        if not isinstance(best, BuildError) and best.registers >= int(mode):
            continue  # the compiler has taken that many by itself
        trial = later_build(build, mode)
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
    elif best.spill_bytes and not larger and target.kind == "intel":
        story.append(f"{kernel.num_warps} warps allow no more registers")
    return GrfChoice(best.mode, ", ".join(story))
