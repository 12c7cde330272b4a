"""A variant of a kernel, and its check against a target's limits."""

from __future__ import annotations

from typing import NamedTuple

from xpu_core._model.errors import LimitError
from xpu_core._model.targets import Target


class Variant(NamedTuple):
    """A register mode, warps and sub-group size with which to build a kernel."""

    mode: str
    num_warps: int
    sub_group_size: int

    def __str__(self) -> str:
        return f"{self.mode} registers, {self.num_warps} warps of {self.sub_group_size}"


def check_variant(kernel: str, variant: Variant, target: Target, *, lanes_may_shrink: bool = False) -> None:
    """Raise `LimitError` unless the target can run the variant.

    Triton lowers the sub-group size to 16 for a kernel that uses DPAS, which makes room for more warps. Pass
    `lanes_may_shrink` to allow for that before the kernel has been compiled.
    """
    mode, num_warps, lanes = variant
    if mode not in (*target.grf_modes, "auto"):
        modes = ", ".join(target.grf_modes)
        raise LimitError(f"Kernel {kernel}: {target.name} has no grf_mode {mode}. Use one of: {modes}, auto")
    if type(num_warps) is not int or num_warps < 1 or num_warps & (num_warps - 1):
        raise LimitError(f"Kernel {kernel}: num_warps must be a power of two, not {num_warps!r}")
    if type(lanes) is not int or lanes not in target.sub_group_sizes:
        sizes = ", ".join(map(str, target.sub_group_sizes))
        raise LimitError(f"Kernel {kernel}: {target.name} has no sub-group size {lanes!r}. Use one of: {sizes}")
    if lanes_may_shrink and "dpas" in target.features:
        lanes = min(target.sub_group_sizes)
    limit = target.max_warps(target.grf_modes[0] if mode == "auto" else mode, lanes)
    if num_warps > limit:
        raise LimitError(
            f"Kernel {kernel}: num_warps={num_warps} with grf_mode={mode} and sub-groups of {variant.sub_group_size} "
            f"does not fit {target.name}, which allows {limit} warps. Use fewer warps, registers or lanes"
        )
