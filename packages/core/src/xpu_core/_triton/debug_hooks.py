"""Detects Triton's own dumps, overrides and hooks, which work only inside its `compile`, in this process.

Some only *observe* a compilation, so the chosen variant is passed through `compile` once for them. Others *edit* the
IR, and then every build must start there.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import triton

_knobs = getattr(triton, "knobs", None)
_OBSERVING_VARIABLES = (
    "TRITON_KERNEL_DUMP",
    "MLIR_ENABLE_DUMP",
    "MLIR_ENABLE_TIMING",
    "MLIR_ENABLE_DIAGNOSTICS",
    "MLIR_ENABLE_REMARK",
    "LLVM_IR_ENABLE_DUMP",
    "LLVM_ENABLE_TIMING",
    "TRITON_ENABLE_LLVM_DEBUG",
    "TRITON_REPRODUCER_PATH",
    "TRITON_TRACK_DUMP",
)
_OBSERVING_KNOBS = (
    "compilation.dump_ir",
    "compilation.listener",
    "runtime.kernel_load_start_hook",
    "runtime.kernel_load_end_hook",
    "runtime.kernel_unload_hook",
)
_EDITING_KNOBS = ("compilation.override", "compilation.use_ir_loc", "runtime.add_stages_inspection_hook")
#: These variables are implemented by Intel's own `ocloc` stage and launcher, so the kernel must be left to those.
_STOCK_VARIABLES = (
    "TRITON_INTEL_ENABLE_IGC_SHADER_DUMP",
    "TRITON_XPU_DUMP_SPIRV_KERNEL_ARGS",
    "TRITON_XPU_ENABLE_DUMP_SPIRV_KERNEL_ARGS",
    "TRITON_DUMP_LAUNCH_PARAMS",
)


def knob(path: str) -> Any:
    """The value of `triton.knobs.GROUP.NAME`, or None if this Triton lacks it or it is an empty hook chain."""
    group, name = path.split(".")
    value = getattr(getattr(_knobs, group, None), name, None)
    return value if getattr(value, "calls", True) else None


def is_observed() -> bool:
    return any(map(_is_on, _OBSERVING_VARIABLES)) or any(map(knob, _OBSERVING_KNOBS))


def ir_override(options: Mapping[str, Any], backend: Any) -> str | None:
    """The name of an option, variable or knob in effect that may change the IR between Triton's stages, if any."""
    if options.get("instrumentation_mode") or getattr(backend, "instrumentation", None):
        return "instrumentation"
    if options.get("ir_override"):
        return "ir_override"
    variables = filter(_is_on, ("TRITON_KERNEL_OVERRIDE", "USE_IR_LOC"))
    return next(variables, None) or next((f"knobs.{path}" for path in _EDITING_KNOBS if knob(path)), None)


def variable_for_stock() -> str | None:
    """A variable that only Intel's own driver obeys, if one is set."""
    return next(filter(_is_on, _STOCK_VARIABLES), None)


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() not in ("", "0", "false", "off", "no")
