"""A `Target` as the capability dictionary that Intel's Triton reads, under every name that a key has had."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from xpu_core._targets import Target

_FEATURE_KEYS = {
    "dpas": ("has_subgroup_matrix_multiply_accumulate",),
    "dpas_tf32": ("has_subgroup_matrix_multiply_accumulate_tensor_float32",),
    "block_io": ("has_subgroup_2d_block_io", "has_2d_block_io"),
    "bf16": ("has_bfloat16_conversions", "has_bfloat16_conversion"),
}


def describe_arch(target: Target) -> dict[str, Any]:
    """It has no `device_id`, with which newer Tritons would compile C++ to question the driver."""
    # With no driver version, they keep to what the long-term-support driver can build.
    version = re.search(r"\d+\.\d+\.\d{5,}(\+\d+)?", target.compiler_version)
    return {
        "name": target.name,
        "arch": target.name,
        "gpu_subslice_count": target.cores,
        "gpu_eu_count": target.cores * target.engines_per_core,
        "max_work_group_size": target.max_work_group_size,
        "max_num_sub_groups": target.max_warps(target.grf_modes[0], min(target.sub_group_sizes)),
        "sub_group_sizes": list(target.sub_group_sizes),
        "has_fp64": target.has_fp64,
        "__intel_already_queried_extensions__": True,
        **({"driver_version": version[0]} if version else {}),
        **{key: feature in target.features for feature, keys in _FEATURE_KEYS.items() for key in keys},
    }


def features_of(capability: Mapping[str, Any]) -> frozenset[str]:
    return frozenset(feature for feature, keys in _FEATURE_KEYS.items() if any(map(capability.get, keys)))
