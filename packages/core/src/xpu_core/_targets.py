"""What a kernel is built for, and the limits of Intel's GPU families."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class Target:
    """A processor that native code is built for.

    `features` may hold `dpas`, `dpas_tf32`, `block_io` and `bf16`; Triton uses only what is listed.
    `compiler` must change whenever the native compiler does, as it is part of every cache key. `compiler_version` is
    for reports and tuning files, so it is the same on every machine that has that compiler.
    """

    name: str
    kind: str = "intel"  # or "cpu", "cuda"
    cores: int
    engines_per_core: int = 8
    register_bytes: int = 64
    #: Pairs of a register count and the hardware threads that a vector engine holds at that count.
    threads_by_registers: tuple[tuple[int, int], ...] = ((128, 8), (256, 4))
    sub_group_sizes: tuple[int, ...] = (16, 32)
    max_work_group_size: int = 1024
    local_memory_bytes: int = 128 * 1024
    has_fp64: bool = True
    features: frozenset[str] = frozenset()
    device_id: int = 0
    compiler: str = ""
    compiler_version: str = ""

    @property
    def grf_modes(self) -> tuple[str, ...]:
        """The fixed register modes, smallest first."""
        return tuple(str(registers) for registers, _ in self.threads_by_registers)

    def max_warps(self, mode: str, sub_group_size: int) -> int:
        """The most warps that one program may have in a fixed register mode."""
        by_items = self.max_work_group_size // sub_group_size
        if self.kind == "cpu":
            return by_items
        if self.kind == "cuda":
            return min(by_items, self._threads_per_engine(int(mode)) * self.engines_per_core)
        return min(by_items, 64 if int(mode) <= 128 else 32)

    def occupancy(self, registers: int, num_warps: int, local_memory_bytes: int) -> float:
        """The share of a core's hardware threads that whole programs can fill, from 0 to 1."""
        programs = self._threads_per_engine(registers) * self.engines_per_core // num_warps
        if local_memory_bytes:
            programs = min(programs, self.local_memory_bytes // local_memory_bytes)
        return programs * num_warps / (self.threads_by_registers[0][1] * self.engines_per_core)

    def _threads_per_engine(self, registers: int) -> int:
        if self.kind == "cuda":  # any count is possible, in steps of 8
            return min(self.threads_by_registers[0][1], 64 // max(-(-registers // 8), 1))
        return next((threads for size, threads in self.threads_by_registers if registers <= size), 0)


_MATRIX = frozenset({"dpas", "dpas_tf32", "block_io", "bf16"})
_XE2 = Target(name="bmg", cores=20, features=_MATRIX)
# Triton emits DPAS only where the smallest sub-group is 16, so these families list none.
_XE_HPG = Target(
    name="dg2",
    cores=32,
    engines_per_core=16,
    register_bytes=32,
    sub_group_sizes=(8, 16, 32),
    local_memory_bytes=64 * 1024,
    has_fp64=False,
)
KNOWN_TARGETS = {
    target.name: target
    for target in (
        Target(name="pvc", cores=64, features=_MATRIX),
        _XE_HPG,
        replace(_XE_HPG, name="mtl", cores=8, has_fp64=True),
        replace(_XE2, name="lnl", cores=8),
        _XE2,
        replace(_XE2, name="ptl", cores=12),
        replace(
            _XE2,
            name="cri",
            cores=32,
            threads_by_registers=((128, 8), (256, 8), (512, 4)),
            local_memory_bytes=384 * 1024,
        ),
    )
}


def describe_target(name: str) -> Target:
    """The limits of an Intel GPU family, with no compiler attached.

    A suffix such as `-h` or `_u` is ignored for the look-up. A family that is newer than this table gets the limits
    of `bmg` and no optional features.
    """
    family = name.replace("_", "-").split("-")[0]
    return replace(KNOWN_TARGETS.get(family) or replace(_XE2, features=frozenset()), name=name)
