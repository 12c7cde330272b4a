"""The matmuls' tiles on each kind of hardware. Token counts play no part."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from xpu_core import Target
from xpu_core_kernels._lib.device import device_of
from xpu_core_kernels._lib.tiles import LANES, Tile
from xpu_core_kernels._ops.experts.moe.matmul.blocks import Access, allows
from xpu_core_kernels._ops.experts.moe.matmul.blocks.kernels import HAS_TMA


class Plan(NamedTuple):
    """A program multiplies `rows` by `depth` with `depth` by `columns` at each step."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int = 1
    access: Access = Access.POINTERS
    band: int = 8
    """Tiles that lie below each other and run together, so that they share the second factor in the cache."""
    programs: int = 0
    """If not 0, only so many run, and each takes tile after tile."""
    lanes: int = LANES

    @property
    def tile(self) -> Tile:
        return Tile(self.rows, self.columns, self.warps, whole_rows=False, stages=self.stages, lanes=self.lanes)


def usable(*matrices: Tensor) -> list[Plan]:
    """The plans that can move these, fastest first."""
    first = matrices[0]
    if first.is_cuda:
        plans = on_cuda(first.device, first.itemsize)
    else:
        plans = on_intel(device_of(first).target, first.itemsize)
    return [
        plan for plan in plans if plan.access is Access.POINTERS or all(allows(plan.access, each) for each in matrices)
    ]


def on_intel(target: Target | None, item_bytes: int) -> list[Plan]:
    """With no target, for the CPU device, where small tiles of one warp build fastest."""
    if target is None:
        return [Plan(16, 16, 16, 1)]
    small = Plan(32, 32, 16, 8, lanes=16)
    if item_bytes == 4 or "block_io" not in target.features:
        return [small]
    # A warp's 2048 sums fill half of the large register file. In the small one, it would load too much for each DPAS.
    return [Plan(128, 256, 32, 16, 2, Access.BLOCK_IO, lanes=16), Plan(64, 64, 32, 16, lanes=16), small]


@functools.cache
def on_cuda(where: torch.device, item_bytes: int) -> list[Plan]:
    """Tuned on Hopper GPUs. Other generations take pointers."""
    if item_bytes == 4:
        return [Plan(64, 64, 32, 8, 2)]
    properties, plain = torch.cuda.get_device_properties(where), Plan(128, 128, 32, 8, 3)
    if properties.major == 9 and HAS_TMA:
        return [Plan(128, 256, 64, 8, 4, Access.TMA, 16, properties.multi_processor_count), plain]
    return [plain]
