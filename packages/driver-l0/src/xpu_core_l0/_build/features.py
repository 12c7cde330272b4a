"""A target's limits and features, as the driver and the compiler tell them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from xpu_core import Target
from xpu_core_l0._build.stack import mentions
from xpu_core_l0._ze.device import Gpu

_EXTENSIONS = {
    "dpas": "cl_intel_subgroup_matrix_multiply_accumulate",
    "dpas_tf32": "cl_intel_subgroup_matrix_multiply_accumulate_tf32",
    "block_io": "cl_intel_subgroup_2d_block_io",
    "bf16": "cl_intel_bfloat16_conversions",
}
#: Old compilers cannot build these for a GPU that has them.
_LATECOMERS = {"dpas_tf32", "block_io"}
_mentions = functools.cache(lambda runtime, identity, text: mentions(runtime, text))


def with_limits(target: Target, gpu: Gpu, threads: Sequence[Sequence[int]] = ()) -> Target:
    """`threads` is the compiler's table of threads by registers, for a GPU that has many register sizes."""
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
    """Without ocloc's list, a late feature stays if the runtime has the name of its extension among its strings."""
    if extensions is None:
        asked = target.features & _LATECOMERS
        known = {name: _mentions(runtime, target.compiler, _EXTENSIONS[name]) for name in asked}
        return replace(target, features=_updated(target.features, known))
    known = {name: extension in extensions for name, extension in _EXTENSIONS.items()}
    return replace(target, features=_updated(target.features, known), has_fp64="cl_khr_fp64" in extensions)


def _updated(features: frozenset[str], known: Mapping[str, bool]) -> frozenset[str]:
    return frozenset(name for name, present in (dict.fromkeys(features, True) | dict(known)).items() if present)
