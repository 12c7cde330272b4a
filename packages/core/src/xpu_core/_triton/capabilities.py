"""A `Target` as the capability dictionary that Intel's Triton reads, under every name that a key has had."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from xpu_core._model.chips import triton_name
from xpu_core._model.targets import Target

_MMA = "has_subgroup_matrix_multiply_accumulate"
#: What follows from the driver's version, such as predicated loads and bfloat16 arithmetic, is left to Triton.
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
#: Intel's own driver leaves these off, and a Triton that has their switch may lack the SPIR-V extension behind it.
_BEYOND_STOCK = frozenset({"dpas_fp8", "dpas_scaled", "prefetch_256", "fp8", "fp4", "atomics_16"})
#: The features that a user decides with `TRITON_INTEL_DEVICE_EXTENSIONS`, and the names that Triton looks for there.
_EXTENSIONS = {
    "dpas": "cl_intel_subgroup_matrix_multiply_accumulate",
    "block_io": "cl_intel_subgroup_2d_block_io",
    "bf16": "cl_intel_bfloat16_conversions",
}


def describe_arch(target: Target) -> dict[str, Any]:
    """It has no `device_id`, with which newer Tritons would compile C++ to question the driver."""
    features, arch, version = target.features, triton_name(target.name), target.driver_version
    if "bf16" not in features:  # for a current driver Triton writes bfloat16 types, which Intel's compiler then refuses
        version = ""
    if target.is_gpu:
        arch = os.environ.get("TRITON_INTEL_DEVICE_ARCH") or arch
        if named := os.environ.get("TRITON_INTEL_DEVICE_EXTENSIONS", "").split():
            features = features - _EXTENSIONS.keys() | {name for name in _EXTENSIONS if _EXTENSIONS[name] in named}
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
        # Triton 3.7.0 takes a version with no "+N", as Debian's driver has, for that of an old driver.
        "driver_version": version if "+" in version or not version else f"{version}+0",
        "__intel_already_queried_extensions__": True,
        **{key: feature in features for feature, keys in _FEATURE_KEYS.items() for key in keys},
    }


def with_stock_features(target: Target) -> Target:
    return dataclasses.replace(target, features=target.features - _BEYOND_STOCK)


def features_of(capability: Mapping[str, Any]) -> dict[str, bool]:
    """The features on which PyTorch's or Triton's dictionary has an answer."""
    return {name: bool(capability[key]) for name, keys in _FEATURE_KEYS.items() for key in keys if key in capability}
