"""What a kernel is built for."""

from __future__ import annotations

from dataclasses import dataclass

#: The register counts that Intel's compiler has a flag for.
_FIXED_SIZES = (128, 256, 512)


@dataclass(frozen=True, kw_only=True)
class Target:
    """A processor that native code is built for.

    `features` may hold `dpas`, `dpas_tf32`, `dpas_fp8`, `dpas_scaled`, `block_io`, `prefetch_256`, `bf16`, `fp8`, `fp4`
    and `atomics_16`; Triton uses only what is listed.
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
    #: As the Level Zero driver gives it, such as `1.15.39122`. With none, Triton keeps to what old drivers can build.
    driver_version: str = ""
    clock_mhz: int = 0

    @property
    def grf_modes(self) -> tuple[str, ...]:
        """The fixed register modes, smallest first."""
        sizes = (registers for registers, _ in self.threads_by_registers)
        return tuple(str(size) for size in sizes if self.kind != "intel" or size in _FIXED_SIZES)

    @property
    def variable_registers(self) -> bool:
        """Whether the compiler gives each kernel as many registers as it needs, in mode `auto`."""
        return self.kind == "intel" and self.threads_by_registers[0][0] < _FIXED_SIZES[0]

    def max_warps(self, mode: str, sub_group_size: int) -> int:
        """The most warps that one program may have in a fixed register mode."""
        by_items = self.max_work_group_size // sub_group_size
        if self.kind == "cpu":
            return by_items
        by_threads = self._threads_per_engine(int(mode)) * self.engines_per_core
        if self.kind == "cuda":
            return min(by_items, by_threads)
        return min(by_items, by_threads or by_items, 64 if int(mode) <= 128 else 32)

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
