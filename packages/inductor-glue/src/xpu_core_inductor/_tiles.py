"""Block sizes and warp counts for Inductor's kernels, and how to shrink them when a kernel spills."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from xpu_core import Target

#: A `looped` reduction walks its rows in blocks, and a `persistent` one holds them whole. `fixed` blocks cannot change.
Kind = Literal["pointwise", "looped", "persistent", "fixed"]

_PREFER_WARPS_BELOW = 16  # a reduction gets more warps before it gets smaller blocks
_NARROW_LANES = 16
_CPU_POINTWISE_BLOCK = 1024


@dataclass(frozen=True)
class Shape:
    """A kernel's iteration space. By block name, such as `XBLOCK`, `sizes` has the extent and `least` the minimum."""

    kind: Kind
    sizes: Mapping[str, int]
    least: Mapping[str, int]
    #: Whether the reduced axis is contiguous in memory.
    along_rows: bool = True


@dataclass(frozen=True)
class Tile:
    """The part of the work that one program does, and the threads that share it."""

    blocks: tuple[tuple[str, int], ...]
    num_warps: int
    lanes: int = 32
    #: If set, the tile is built in this register mode, and no policy is consulted.
    mode: str = ""
    #: The config's other fields as text, so that different configs compare unequal.
    rest: str = ""
    #: The Inductor config that this tile was derived from.
    config: Any = field(default=None, compare=False, repr=False)

    def with_blocks(self, sizes: Mapping[str, int]) -> Tile:
        return replace(self, blocks=tuple((name, sizes.get(name, size)) for name, size in self.blocks))

    def __str__(self) -> str:
        warps = f"{self.num_warps} warps" + (f" of {self.lanes} lanes" if self.lanes != Tile.lanes else "")
        return ", ".join([*(f"{name}={size}" for name, size in self.blocks), warps])


def per_warp(tile: Tile, shape: Shape) -> int:
    """The elements that a warp holds of each tensor, which is what its registers must fit."""
    whole = {name: size for name, size in shape.sizes.items() if name[0] == "R"}
    return max(math.prod((whole | dict(tile.blocks)).values()) // tile.num_warps, tile.lanes)


def lighter(tile: Tile, shape: Shape, target: Target, *, warps_pinned: bool) -> Tile | None:
    """A tile with half as much for each warp to hold, or None where there is none."""
    if shape.kind == "fixed":
        return None
    if per_warp(tile, shape) == tile.lanes:
        if warps_pinned or tile.lanes == _NARROW_LANES or _NARROW_LANES not in target.sub_group_sizes:
            return None
        tile = replace(tile, lanes=_NARROW_LANES)
        if per_warp(tile, shape) == _NARROW_LANES:
            return tile
    most_warps = 0 if warps_pinned else target.max_warps(target.grf_modes[0], tile.lanes)
    shrinkable = {name: size for name, size in tile.blocks if size > shape.least.get(name, 1)}
    prefers_warps = shape.kind != "pointwise" and tile.num_warps < _PREFER_WARPS_BELOW
    if tile.num_warps < most_warps and (prefers_warps or not shrinkable):
        return replace(tile, num_warps=tile.num_warps * 2)
    if not shrinkable:
        return None
    largest = max(shrinkable, key=shrinkable.__getitem__)
    return tile.with_blocks({largest: shrinkable[largest] // 2})


def for_cpu(tile: Tile, shape: Shape) -> Tile:
    """A tile for the CPU. Few elements per thread keep builds fast, and one warp per reduction avoids barriers."""
    per_thread = 1
    if shape.kind == "pointwise":
        block, size, per_thread = "XBLOCK", _CPU_POINTWISE_BLOCK, 4  # one vector load
    elif shape.along_rows:
        block, size = max(name for name in shape.sizes if name[0] == "R"), tile.lanes
    else:
        block, size = "XBLOCK", tile.lanes
    size = min(size, shape.sizes[block])
    sizes = {name: max(size if name == block else 1, shape.least.get(name, 1)) for name, _ in tile.blocks}
    return replace(tile.with_blocks(sizes), num_warps=max(size // (tile.lanes * per_thread), 1))
