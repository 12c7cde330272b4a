"""What the built-in policies share."""

from __future__ import annotations

from xpu_core import Build, Builder, BuildError, Config, Kernel, LimitError, Target

#: Live data, in register files, from which a kernel's second mode is built beside its first. Nearly all kernels above
#: the first figure spill. Above the second many do, which is worth a build only if no other kernel needs the worker.
_SURE_TO_SPILL, _MAY_SPILL = 2, 1


def is_likely_to_spill(kernel: Kernel, target: Target, build: Builder, config: Config) -> bool:
    """Whether to start a build with more registers before the first one's spill is known."""
    mode = build.variant("default").mode
    if config.workers < 2 or mode == "auto":
        return False
    held_bytes = build.live_bytes // kernel.num_warps
    files = _MAY_SPILL if build.idle_workers > 1 else _SURE_TO_SPILL
    return held_bytes >= files * int(mode) * target.register_bytes + config.spill_threshold_for(kernel.name)


def try_build(build: Builder, mode: str, *shape: int) -> Build | None:
    """Build a variant, or return None if that fails. The report still shows why it failed."""
    try:
        return build(mode, *shape)
    except (BuildError, LimitError):
        return None


def spills(outcome: Build | Exception) -> str:
    if isinstance(outcome, Exception):
        return "fails to build"
    return f"spills {outcome.spill_bytes} bytes" if outcome.spill_bytes else "does not spill"
