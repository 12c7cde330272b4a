"""The fallback on an Intel GPU for kernels that xpu-core cannot serve: Intel's backend and driver handle them."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import triton

from xpu_core._formats.zebin import read_zebin
from xpu_core._model.modes import normalise_mode
from xpu_core._model.targets import Target
from xpu_core._report.model import KernelReport
from xpu_core._triton import debug_hooks
from xpu_core._triton.backend import intels_own_backend, mode_for_triton, stock_compile, with_both_sub_group_options
from xpu_core._triton.source import location_of
from xpu_core._triton.stock import intel_driver


class Bypass:
    def reason_for_all(self) -> str | None:
        """Why every kernel must be left to Triton, if that is so."""
        variable = debug_hooks.variable_for_stock()
        return variable and f"{variable} is set"

    def reason_for(self, target: Any, options: Mapping[str, Any]) -> str | None:
        """Why a call of `triton.compile` is one that only Triton can serve, if it is."""
        if options.get("generate_native_code"):  # AOTInductor, cpp_wrapper and Inductor's static launcher
            return "its caller asks for Triton's own native code, to load by itself"
        if _is_foreign(target):
            return "its caller names another GPU"
        return None

    def compile(
        self, src: Any, named: Any, options: Mapping[str, Any], own: Target, origin: str, reason: str
    ) -> tuple[Any, KernelReport]:
        """The kernel and its record. `named` is the caller's `GPUTarget`, if any, and `own` the device's target."""
        options, is_foreign = with_both_sub_group_options(options), _is_foreign(named)
        if isinstance(mode := options.get("grf_mode"), str | int):
            options["grf_mode"] = mode_for_triton(normalise_mode(mode))
        with intels_own_backend():
            kernel = stock_compile(src, named if is_foreign else intel_driver().get_current_target(), options)
        return kernel, _record_of(kernel, own, origin, reason, here=not is_foreign)


def _is_foreign(target: Any) -> bool:
    """Whether a caller's `GPUTarget` is for another GPU than the current one."""
    current, named = triton.runtime.driver.active.get_current_target().arch, target.arch if target else {}
    return any(key in named and named[key] != current.get(key) for key in ("name", "architecture"))


def _record_of(kernel: Any, target: Target, origin: str, reason: str, *, here: bool) -> KernelReport:
    """The kernel's entry in the report. If it has no zebin to read, it is loaded to learn its registers and spills."""
    registers = spill_bytes = None
    if "zebin" in kernel.asm:
        native, *_ = (found for found in read_zebin(kernel.asm["zebin"]) if found.name == kernel.name)
        registers, spill_bytes = native.registers, native.spill_bytes
    elif here:
        with contextlib.suppress(Exception):  # the first launch will raise it, as without xpu-core
            kernel._init_handles()
            registers, spill_bytes = kernel.n_regs or None, kernel.n_spills
    return KernelReport(
        name=kernel.name,
        target=target.name if here else str(kernel.metadata.target.arch.get("arch", "another GPU")),
        location=location_of(kernel.src),
        signature=", ".join(f"{name}: {kind}" for name, kind in kernel.src.signature.items()),
        origin=origin,
        grf=registers,
        num_warps=kernel.metadata.num_warps,
        sub_group_size=kernel.metadata.threads_per_warp,
        spill_bytes=spill_bytes,
        default_spill_bytes=None,
        local_memory_bytes=kernel.metadata.shared,
        builds=0,
        decided_by="triton",
        reason="its own rule chose the registers",
        notes=(f"Triton built and launches it, with no policy of xpu-core, as {reason}.",),
        code=kernel.hash[:16],
        compiler=target.compiler_version if here else "",
    )
