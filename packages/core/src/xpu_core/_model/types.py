"""The values that pass through hooks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

from xpu_core._model.targets import Target
from xpu_core._model.variants import Variant


@dataclass(frozen=True, kw_only=True)
class Device:
    """A place where kernels run. `index` is the one that PyTorch uses for tensors of type `torch_type`."""

    driver: str
    description: str
    torch_type: str  # "cpu", "xpu" or "cuda"
    index: int = 0
    target: Target
    compute_units: int
    #: Accepts launches and executes nothing.
    simulated: bool = False
    #: The device type that the program sees in place of `torch_type`, where the driver emulates one in PyTorch.
    #: Other drivers would take the emulated device for a real one, so their offers are not used.
    emulates: str = ""

    @property
    def kind(self) -> str:
        """`cpu` or `gpu`."""
        return "cpu" if self.torch_type == "cpu" else "gpu"


@dataclass(frozen=True)
class Unavailable:
    """A device or a compiler that a driver cannot offer, with the reason and the remedy."""

    what: str
    reason: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.what}: {self.reason}. {self.remedy}"


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """One specialisation of a Triton function, as its author asked for it."""

    name: str
    #: `file:line` of the definition.
    location: str
    #: Argument types and compile-time values, as text.
    signature: str
    num_warps: int
    sub_group_size: int
    #: A mode that the config or the kernel has fixed, or `default`.
    grf_mode: str = "default"
    #: `user` or `inductor`.
    origin: str = "user"


@dataclass(frozen=True)
class Param:
    """One parameter of a SPIR-V entry point.

    `type` is `ptr`, `i1`, `i8` to `i64`, `u8` to `u64`, `fp16`, `bf16`, `fp32` or `fp64` for values that the caller
    passes. Two types are hidden from callers and come last: `null` is bound to a null pointer, and `local` to
    `size_bytes` of local memory.
    """

    name: str
    type: str
    size_bytes: int

    @property
    def hidden(self) -> bool:
        """Whether the launcher supplies the value."""
        return self.type in ("null", "local")


@dataclass(frozen=True, kw_only=True)
class Program:
    """Triton's output for one kernel: SPIR-V and how to call it. A work-group is `num_warps * sub_group_size` wide."""

    name: str
    spirv: bytes = field(repr=False)
    params: tuple[Param, ...]
    num_warps: int
    sub_group_size: int
    local_memory_bytes: int
    #: What Triton asks of the native compiler, apart from the register mode.
    build_flags: str = ""
    #: For CUDA there is no SPIR-V. These are the PTX, and Triton's own `CompiledKernel` for it.
    ptx: str = field(default="", repr=False)
    triton_kernel: Any = field(default=None, repr=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class NativeCode:
    """A native compiler's output. `registers` is what the compiler used, which may not be what was asked."""

    binary: bytes = field(repr=False)
    registers: int
    spill_bytes: int
    log: str = ""


@dataclass(frozen=True, kw_only=True)
class Build:
    """One variant of a kernel, built for one target. `spill_bytes` is per hardware thread."""

    program: Program
    binary: bytes = field(repr=False)
    mode: str
    registers: int
    spill_bytes: int
    occupancy: float
    #: How long the native build took. For a cached build, that is the time of the original.
    build_seconds: float

    @property
    def num_warps(self) -> int:
        """Warps (sub-groups) in one program."""
        return self.program.num_warps

    @property
    def sub_group_size(self) -> int:
        """Lanes in one warp."""
        return self.program.sub_group_size


@dataclass(frozen=True, kw_only=True)
class MachineCode:
    """One kernel of a zebin, as `xpu_profile` gets it."""

    name: str
    #: The whole zebin, and the text that `xpu_disassemble` made of this kernel.
    binary: bytes = field(repr=False)
    listing: str = field(repr=False)
    spill_bytes: int
    #: Those of the GPU, as in `Target.features`.
    features: frozenset[str]
    #: If false, instructions are not to be traced to source lines.
    by_line: bool = True
    #: `file:line` of the kernel, its program, and its IR with layouts. They are empty where only the zebin is known.
    location: str = ""
    program: Program | None = None
    ttgir: str = field(default="", repr=False)


@dataclass(frozen=True)
class Rewriter:
    """All plugins' `xpu_rewrite_ir` as one function, with a key that changes with those plugins and the config."""

    apply: Callable[[str, Kernel, Target], str]
    key: str


@dataclass(frozen=True)
class GrfChoice:
    """A policy's answer. Warps and sub-group size that are left as None stay as the kernel has them."""

    mode: str | int
    reason: str
    num_warps: int | None = None
    sub_group_size: int | None = None


class Builder(Protocol):
    """The `build` argument of a policy. Each variant is built at most once, and cached."""

    @property
    def warps_pinned(self) -> str | None:
        """Why warps and sub-group size must stay as they are for this kernel, or None where they may change."""

    @property
    def live_bytes(self) -> int:
        """An upper estimate of the bytes that a program keeps live across a reduction. It needs no native build."""

    @property
    def idle_workers(self) -> int:
        """How many builds could start now without waiting. It may guide what is built ahead, but not the choice."""

    def variant(self, mode: str | int, num_warps: int | None = None, sub_group_size: int | None = None) -> Variant:
        """The variant that these arguments stand for, with defaults filled in. Raises `LimitError` if it cannot run."""

    def __call__(self, mode: str | int, num_warps: int | None = None, sub_group_size: int | None = None) -> Build:
        """Build a variant. Raises `LimitError` if the target cannot hold it, and `BuildError` if a compiler fails."""

    def start(self, mode: str | int, num_warps: int | None = None, sub_group_size: int | None = None) -> Future[Build]:
        """Begin a build and return at once, so that several run in parallel."""

    def spills_in_loop(self, variant: Variant) -> bool | None:
        """Whether its machine code spills or fills inside a loop. None where that code cannot be read."""

    def time(self, variants: Sequence[Variant]) -> list[list[float]] | str:
        """Samples in milliseconds for each variant, or why the kernel cannot be timed. For a `timed` policy only."""


class Launcher(Protocol):
    """A loaded kernel. It is called for every launch, from any thread."""

    def __call__(self, grid_x: int, grid_y: int, grid_z: int, stream: int, /, *args: Any) -> None:
        """Launch with one argument for each parameter that is not hidden. An empty grid does nothing."""

    def close(self) -> None:
        """Unload the kernel. Later launches raise `LaunchError`."""


class Recording(Protocol):
    """What `xpu_record` has made of a step."""

    #: What the step returned while it was recorded. Each replay writes these same tensors.
    output: Any

    def replay(self) -> None:
        """Submit the step's work again, in order with the current stream, and run none of its Python."""

    def close(self) -> None:
        """Free the recording and its memory."""
