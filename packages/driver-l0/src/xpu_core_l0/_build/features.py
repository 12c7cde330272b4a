"""Fills in a target's limits and features from what the driver and the compiler report."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from xpu_core import Target
from xpu_core_l0._build.stack import mentions
from xpu_core_l0._ze.device import Gpu

#: Compiler support for these came after the hardware did.
_NEED_RECENT_COMPILER = {"dpas_tf32", "block_io"}
_mentions = functools.cache(lambda runtime, identity, text: mentions(runtime, text))


def with_limits(target: Target, gpu: Gpu, threads: Sequence[Sequence[int]] = ()) -> Target:
    """Copy the GPU's limits into the target. `threads` has (registers, threads) pairs, if the register count varies."""
    # Xe-LP and older have one register size, and 7 threads.
    fixed = ((128, gpu.threads_per_engine),) if gpu.threads_per_engine < 8 else target.threads_by_registers
    return replace(
        target,
        engines_per_core=gpu.engines_per_core,
        register_bytes=32 if 8 in gpu.sub_group_sizes else 64,
        threads_by_registers=tuple((size, count) for size, count in threads) or fixed,
        sub_group_sizes=tuple(gpu.sub_group_sizes),
        max_work_group_size=gpu.max_work_group_size,
        local_memory_bytes=gpu.local_memory_bytes,
        has_fp64=gpu.has_fp64,
        features=_updated(target.features, {"atomics_16": gpu.has_16_bit_atomics}),
    )


def with_extensions(target: Target, extensions: frozenset[str] | None, runtime: Path) -> Target:
    """Set the features from ocloc's list of extensions.

    With no list, the family's features stay, except that a recent one needs its extension's name to appear in the
    `runtime` library.
    """
    if extensions is None:
        asked = target.features & _NEED_RECENT_COMPILER
        known = {name: _mentions(runtime, target.compiler, Target.EXTENSIONS[name]) for name in asked}
        return replace(target, features=_updated(target.features, known))
    known = {name: extension in extensions for name, extension in Target.EXTENSIONS.items()}
    return replace(target, features=_updated(target.features, known), has_fp64="cl_khr_fp64" in extensions)


def _updated(features: frozenset[str], known: Mapping[str, bool]) -> frozenset[str]:
    return frozenset(name for name, present in (dict.fromkeys(features, True) | dict(known)).items() if present)
