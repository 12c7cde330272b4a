"""Turns a `Target` into the capability dictionary that Intel's Triton reads, with every version's key names."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from xpu_core._model.chips import triton_name
from xpu_core._model.targets import Target

_MMA = "has_subgroup_matrix_multiply_accumulate"
#: Triton's keys for each feature. It derives others, such as predicated loads, from the driver's version.
_FEATURE_KEYS = {
    "dpas": (_MMA,),
    "dpas_tf32": (f"{_MMA}_tensor_float32",),
    "dpas_fp8": (f"{_MMA}_bfloat8",),
    "dpas_scaled": ("has_subgroup_scaled_matrix_multiply_accumulate",),
    "block_io": ("has_subgroup_2d_block_io", "has_2d_block_io"),
    "prefetch_256": ("has_256b_prefetch",),
    "bf16": ("has_bfloat16_conversions", "has_bfloat16_conversion"),
    "fp8": ("has_f8_conversions",),
    "fp4": ("has_f4_conversions",),
    "atomics_16": ("has_16bit_atomics",),
}
#: Intel's own Triton driver leaves these off. A Triton may accept their keys but lack the SPIR-V extension for them.
_EXPERIMENTAL = frozenset({"dpas_fp8", "dpas_scaled", "prefetch_256", "fp8", "fp4", "atomics_16"})
#: The features that `TRITON_INTEL_DEVICE_EXTENSIONS` overrides when it is set.
_OVERRIDABLE = frozenset({"dpas", "block_io", "bf16"})


def describe_arch(target: Target) -> dict[str, Any]:
    """The dictionary. It omits `device_id`, which would make newer Tritons compile C++ to query the driver."""
    features, arch, version = target.features, triton_name(target.name), target.driver_version
    # Pose as an old driver. For a new one Triton emits bfloat16 types, which the compiler rejects on such a chip.
    if "bf16" not in features:
        version = ""
    if target.is_gpu:
        arch = os.environ.get("TRITON_INTEL_DEVICE_ARCH") or arch
        if named := os.environ.get("TRITON_INTEL_DEVICE_EXTENSIONS", "").split():
            features = features - _OVERRIDABLE | {name for name in _OVERRIDABLE if Target.EXTENSIONS[name] in named}
    return {
        "name": target.name,
        "arch": arch,
        "gpu_subslice_count": target.cores,
        "gpu_eu_count": target.cores * target.engines_per_core,
        "max_work_group_size": target.max_work_group_size,
        "max_num_sub_groups": target.max_warps(target.grf_modes[0], min(target.sub_group_sizes)),
        "sub_group_sizes": list(target.sub_group_sizes),
        "has_fp64": target.has_fp64,
        "core_clock_rate": target.clock_mhz * 1000,
        # Triton 3.7.0 treats a version with no "+N" suffix as old, and Debian's current driver reports none.
        "driver_version": version if "+" in version or not version else f"{version}+0",
        "__intel_already_queried_extensions__": True,
        **{key: feature in features for feature, keys in _FEATURE_KEYS.items() for key in keys},
    }


def with_stock_features(target: Target) -> Target:
    """The target with only the features that Intel's own Triton driver would enable."""
    return dataclasses.replace(target, features=target.features - _EXPERIMENTAL)


def features_of(capability: Mapping[str, Any]) -> dict[str, bool]:
    """The inverse: each feature that PyTorch's or Triton's capability dictionary mentions, and whether it is on."""
    return {name: bool(capability[key]) for name, keys in _FEATURE_KEYS.items() for key in keys if key in capability}
