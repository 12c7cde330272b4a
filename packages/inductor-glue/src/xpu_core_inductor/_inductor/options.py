"""Inductor's config for our graphs. It is applied to each compilation, and the user's own is never changed."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from xpu_core import ConfigError, Runtime
from xpu_core_inductor._inductor.probe import require

#: Ever less fusion, tried in turn when a kernel spills at every block size.
LESS_FUSION: tuple[dict[str, Any], ...] = (
    {"max_fusion_size": 8, "triton.persistent_reductions": False, "triton.mix_order_reduction": False},
    {
        "max_fusion_size": 1,
        "triton.persistent_reductions": False,
        "triton.mix_order_reduction": False,
        "realize_opcount_threshold": 8,
        "realize_acc_reads_threshold": 4,
    },
)
# These launch kernels from C++ or from an FX graph, where no hook of ours is reached.
_REFUSED = ("cpp_wrapper", "fx_wrapper", "triton.store_cubin")
_GRAPHS = "triton.cudagraphs"


def current() -> dict[str, Any]:
    """All of Inductor's options, by name."""
    return dict(require("torch._inductor.config:get_config_copy")())


def checked(mode: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """The Inductor config that `mode` and `options` stand for, validated as plain `torch.compile` would."""
    wrapper = require("torch:_TorchCompileInductorWrapper", "mode", "options", "dynamic")
    try:
        return dict(wrapper(mode, dict(options), None).config)
    except RuntimeError as error:
        raise ConfigError(f"Inductor refuses the mode or the options of torch.compile: {error}") from None


def known(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the options that this Inductor has."""
    names = current()
    return {name: value for name, value in options.items() if name in names}


def bypassing_option(asked: Mapping[str, Any]) -> str | None:
    """The name of an option in effect that would launch kernels without xpu-core, if there is one."""
    effective = current() | dict(asked)
    return next((name for name in _REFUSED if effective.get(name)), None)


def asks_for_replay(asked: Mapping[str, Any]) -> bool:
    """True under the modes `reduce-overhead` and `max-autotune`."""
    return bool((current() | dict(asked)).get(_GRAPHS))


def for_runtime(runtime: Runtime, asked: Mapping[str, Any]) -> dict[str, Any]:
    """The options of one compilation. The user's override our defaults, and those that we require override both."""
    effective = current() | dict(asked)
    if refused := bypassing_option(asked):
        raise ConfigError(f"Inductor's option {refused} bypasses xpu-core's launcher. Turn it off for this backend")
    if os.environ.get("TRITON_INTERPRET") == "1":
        raise ConfigError("TRITON_INTERPRET=1 leaves no kernel to build. Unset it: the CPU device runs kernels too")
    defaults: dict[str, Any] = {"autotune_num_choices_displayed": 0, "max_autotune_report_choices_stats": False}
    # Inductor's compile workers would have no runtime, so ours do the parallel builds.
    needed: dict[str, Any] = {"compile_threads": 1, "autotune_in_subproc": False}
    needed[_GRAPHS] = False  # they capture nothing on xpu, and our replay takes their place
    on_cpu = runtime.device.kind == "cpu"
    if on_cpu:
        require("torch._inductor.config:cpu_backend")
        needed["cpu_backend"] = "triton"
    if on_cpu and runtime.target is None:
        defaults["triton.persistent_reductions"] = False  # a loop builds and runs faster than an unrolled row
    if on_cpu or not can_time(runtime):
        # Triton templates cannot be timed here, or lose to the CPU's libraries. Use one only if ATen is excluded.
        for name in ("max_autotune_gemm_backends", "max_autotune_conv_backends"):
            needed[name] = "ATEN" if "ATEN" in effective[name].upper() else "TRITON"
        # The scripts that Inductor writes to time a fusion are for GPUs only.
        needed |= {f"benchmark_{kind}": False for kind in ("fusion", "epilogue_fusion", "template_fusion")}
        needed["triton.multi_kernel"] = 0
    if not can_time(runtime):
        needed["coordinate_descent_tuning"] = False
    elif runtime.target is not None:
        defaults["triton.spill_threshold"] = 1 << 30  # let Inductor time configs that spill, instead of skipping them
    return known(defaults) | dict(asked) | known(needed)


def can_time(runtime: Runtime) -> bool:
    """Whether kernels really run on the processor that they are tuned for."""
    device = runtime.device
    return not (runtime.config.build_only or device.simulated or (device.kind == "cpu" and runtime.target))
