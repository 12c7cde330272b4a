"""What a kernel is built for, and how each kind of processor shares its registers among threads."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from xpu_core._model.modes import normalise_mode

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

    #: The OpenCL extension by which a driver announces each of these features.
    EXTENSIONS: ClassVar[dict[str, str]] = {
        "dpas": "cl_intel_subgroup_matrix_multiply_accumulate",
        "dpas_tf32": "cl_intel_subgroup_matrix_multiply_accumulate_tf32",
        "block_io": "cl_intel_subgroup_2d_block_io",
        "bf16": "cl_intel_bfloat16_conversions",
    }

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
    #: The bytes to which the base of a 2D block access must be aligned.
    block_io_alignment: int = 64
    features: frozenset[str] = frozenset()
    device_id: int = 0
    compiler: str = ""
    compiler_version: str = ""
    #: The Level Zero driver's version, such as `1.15.39122`. If empty, Triton avoids newer instructions.
    driver_version: str = ""
    clock_mhz: int = 0
    #: What Intel's offline compiler calls it, where that is not `name`.
    ocloc_name: str = ""

    @property
    def is_gpu(self) -> bool:
        """Whether builds for it have register modes, spills and occupancy. Those for the CPU have none."""
        return register_file(self).is_gpu

    @property
    def modes_are_caps(self) -> bool:
        """Whether a mode only limits a compiler that otherwise takes the registers that it needs, as on CUDA."""
        return register_file(self).modes_are_caps

    @property
    def grf_modes(self) -> tuple[str, ...]:
        """The fixed register modes, smallest first."""
        return tuple(map(str, register_file(self).fixed_sizes()))

    @property
    def variable_registers(self) -> bool:
        """Whether the compiler gives each kernel as many registers as it needs, in mode `auto`."""
        return register_file(self).is_variable()

    def max_warps(self, mode: str, sub_group_size: int) -> int:
        """The most warps that one program may have in a fixed register mode, or whatever `auto` comes to."""
        file = register_file(self)
        return file.max_warps(file.auto_size() if mode == "auto" else int(mode), sub_group_size)

    def occupancy(self, registers: int, num_warps: int, local_memory_bytes: int) -> float:
        """The share of a core's hardware threads that whole programs can fill, from 0 to 1."""
        programs = register_file(self).threads_per_engine(registers) * self.engines_per_core // num_warps
        if local_memory_bytes:
            programs = min(programs, self.local_memory_bytes // local_memory_bytes)
        return programs * num_warps / (self.threads_by_registers[0][1] * self.engines_per_core)


class RegisterFile:
    """How a GPU trades registers for threads: it has a few register counts, and each allows so many threads."""

    is_gpu = True
    modes_are_caps = False

    def __init__(self, target: Target) -> None:
        self.target = target

    def fixed_sizes(self) -> list[int]:
        return [registers for registers, _ in self.target.threads_by_registers]

    def is_variable(self) -> bool:
        return False

    def auto_size(self) -> int:
        """The register count to assume for mode `auto` when limiting warps."""
        return 256

    def threads_per_engine(self, registers: int) -> int:
        return next((threads for size, threads in self.target.threads_by_registers if registers <= size), 0)

    def max_warps(self, registers: int, lanes: int) -> int:
        by_items = self.target.max_work_group_size // lanes
        by_threads = self.threads_per_engine(registers) * self.target.engines_per_core
        return min(by_items, by_threads or by_items, 64 if registers <= 128 else 32)

    def resolve_mode(self, mode: object, num_warps: int) -> str:
        """The mode that is really built when `mode` is asked for."""
        mode, target = normalise_mode(mode), self.target
        if mode == "default" and self.is_variable():
            mode = "auto"
        # In mode `auto` the compiler ignores the warp count, and could pick too many registers for it to launch.
        if mode == "default" or (mode == "auto" and num_warps > target.max_warps(mode, min(target.sub_group_sizes))):
            return target.grf_modes[0]
        return mode


class _IntelRegisters(RegisterFile):
    def fixed_sizes(self) -> list[int]:
        return [size for size in super().fixed_sizes() if size in _FIXED_SIZES]

    def is_variable(self) -> bool:
        return self.target.threads_by_registers[0][0] < _FIXED_SIZES[0]


class _CpuRegisters(RegisterFile):
    is_gpu = False

    def max_warps(self, registers: int, lanes: int) -> int:
        return self.target.max_work_group_size // lanes

    def resolve_mode(self, mode: object, num_warps: int) -> str:
        normalise_mode(mode)  # the CPU ignores the mode, but a misspelt one is still an error
        return self.target.grf_modes[0]


class _CudaRegisters(RegisterFile):
    """Any count is possible, in steps of 8. A number is a cap, and `auto` leaves the cap as the kernel has it."""

    modes_are_caps = True

    def auto_size(self) -> int:
        return self.fixed_sizes()[0]

    def threads_per_engine(self, registers: int) -> int:
        return min(self.target.threads_by_registers[0][1], 64 // max(-(-registers // 8), 1))

    def max_warps(self, registers: int, lanes: int) -> int:
        by_threads = self.threads_per_engine(registers) * self.target.engines_per_core
        return min(self.target.max_work_group_size // lanes, by_threads)

    def resolve_mode(self, mode: object, num_warps: int) -> str:
        mode = str(mode) if str(mode) in self.target.grf_modes else normalise_mode(mode)
        return {"default": "auto", "256": "255"}.get(mode, mode)


_REGISTER_FILES: dict[str, type[RegisterFile]] = {
    "intel": _IntelRegisters,
    "cpu": _CpuRegisters,
    "cuda": _CudaRegisters,
}


def register_file(target: Target) -> RegisterFile:
    return _REGISTER_FILES.get(target.kind, RegisterFile)(target)
