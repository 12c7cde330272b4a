"""The configs of a `@triton.autotune` kernel, as the hook `xpu_rank_configs` sees them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from xpu_core._model.types import Build


class Product(NamedTuple):
    """A `tl.dot` of a `rows` x `depth` tile with a `depth` x `columns` one."""

    rows: int
    columns: int
    depth: int
    item_bytes: int
    #: False for float32 at full precision, and for float64, which matrix engines lack.
    suits_matrix_engine: bool
    #: How often one program runs it.
    times: float


class Access(NamedTuple):
    """A load or a store of a tile."""

    size_bytes: int
    #: The length of the tile's last dimension, in bytes.
    row_bytes: int
    #: Whether it goes through a block pointer or a descriptor, and so can use 2D block IO.
    is_block: bool
    times: float


class Reduction(NamedTuple):
    """A reduction or a scan over `length` elements, for each of `rows`."""

    rows: int
    length: int
    times: float


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What one program does, read from Triton's front end with the launch's own sizes. It needs no build.

    Both arms of a branch count, and a size that the kernel reads from memory is taken to be 1024.
    """

    products: tuple[Product, ...]
    accesses: tuple[Access, ...]
    reductions: tuple[Reduction, ...]
    #: Operations on floats, times their elements.
    float_operations: float
    #: Turns of loops that access memory.
    turns: float
    #: The most data that it holds across a product or a reduction.
    live_bytes: int


class Candidate(Protocol):
    """One config, with the arguments of the launch that is being tuned."""

    @property
    def values(self) -> Mapping[str, Any]:
        """Its keywords, such as `BLOCK_M`, with `num_warps` and `num_stages`."""

    @property
    def num_warps(self) -> int: ...

    @property
    def grf_mode(self) -> str:
        """A mode that the config or the settings have fixed, or `default`."""

    @property
    def programs(self) -> int:
        """The size of its grid."""

    @property
    def workload(self) -> Workload | None:
        """None where Triton's front end refuses the config, or its IR cannot be read."""

    def build(self) -> Build:
        """The variant that the policy chooses for it. Raises `LimitError` or `BuildError` if there is none."""

    def profile(self) -> Any:
        """The `Profile` of that build, as in a report, or None where its machine code cannot be read."""


class Rank(NamedTuple):
    """A place in the answer of `xpu_rank_configs`. The report shows the reasons."""

    candidate: Candidate
    reasons: str = ""
