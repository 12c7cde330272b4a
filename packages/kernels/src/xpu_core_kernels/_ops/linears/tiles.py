"""The tiles of the products for a few rows, on each kind of hardware."""

from typing import NamedTuple

from torch import Tensor

from xpu_core_kernels._lib.device import device_of
from xpu_core_kernels._lib.tiles import LANES, Tile

MAX_ROWS = 32
"""The most rows for which a weight is read only once."""


class Plan(NamedTuple):
    """At each step, a program multiplies `outs` rows by `step` columns of a weight with `tokens` rows of the input."""

    tokens: int
    outs: int
    step: int
    warps: int
    stages: int = 1
    splits: int = 1
    """The parts of a step that separate warps multiply."""
    lanes: int = LANES

    @property
    def tile(self) -> Tile:
        return Tile(self.outs, self.step, self.warps, whole_rows=False, lanes=self.lanes)

    @property
    def constants(self) -> tuple[int, ...]:
        """OUTS, STEP, STAGES and LANES."""
        return self.outs, self.step, self.stages, self.lanes


class Problem(NamedTuple):
    """What a plan depends on."""

    tokens: int
    """1, 16 or 32: the rows that a program takes."""
    height: int
    """The rows of all the weights that the launch reads."""
    depth: int
    quantized: bool
    aligned: bool
    gated: bool


def token_tile(rows: int, x: Tensor, weight: Tensor) -> int:
    """The rows that a program takes. `tl.dot` needs 16, and is fast only for 16-bit factors."""
    return 1 if rows == 1 or x.itemsize == 4 or weight.itemsize == 4 else 16 if rows <= 16 else MAX_ROWS


def plan_for(x: Tensor, problem: Problem) -> Plan:
    device = device_of(x)
    if device.is_cuda:
        return _one_token_on_cuda(problem) if problem.tokens == 1 else _many_tokens_on_cuda(problem, device.room)
    if device.target is None:  # On the CPU device, small tiles of one warp build fastest.
        return Plan(1, 4, 256, 1) if problem.tokens == 1 else Plan(problem.tokens, 16, 64, 1)
    return _on_intel(problem, device.target.register_bytes)


def _one_token_on_cuda(problem: Problem) -> Plan:
    """Tuned on Hopper GPUs, as is the next. The fewer rows a weight has, the more warps share each."""
    _, height, depth, quantized, aligned, gated = problem
    if not aligned:
        return Plan(1, 2, 512, 4)
    if quantized:
        if gated:
            return Plan(1, 4, 1024, 1)
        return Plan(1, 4, 4096, 4) if depth > 2 * height and _fits(depth, 4096) else Plan(1, 2, 1024, 1, 3)
    if height <= 256:
        return Plan(1, 1, 1024, 4, 8)
    if _fits(depth, 1024) and (gated or height < 4096):
        return Plan(1, 1, 1024, 4, 4)
    return Plan(1, 2, 512, 2, 4) if _fits(depth, 512) else Plan(1, 4, 256, 1, 3)


def _fits(depth: int, step: int) -> bool:
    """Whether such steps leave at most an eighth of their lanes idle."""
    return 8 * (-depth % step) <= depth + -depth % step


def _many_tokens_on_cuda(problem: Problem, room: int) -> Plan:
    tokens, height, _, quantized, aligned, gated = problem
    if not aligned:
        return Plan(tokens, 16, 64, 4)
    if quantized:
        return Plan(tokens, tokens if height >= 4096 else 16, 512, 4, splits=4)
    outs, step, warps = (64, 128, 4) if height >= 16384 else (16, 256, 2)
    stage_bytes = 2 * step * (outs * (2 if gated else 1) + tokens)
    return Plan(tokens, outs, step, warps, max(min(room // stage_bytes, 4), 1))


def _on_intel(problem: Problem, register_bytes: int) -> Plan:
    """Tiles that do not spill. Those for one token fit the small register file."""
    wide, share = register_bytes == 64, 2 if problem.gated else 1
    if problem.tokens > 1 and wide and problem.aligned:
        tokens = 16 if problem.gated else problem.tokens  # Two tiles of sums for 32 tokens spill with Triton 3.7.
        return Plan(tokens, 32, (128 if problem.quantized else 64) // share, 8, lanes=16)
    # Otherwise each row gets its own programs. The chips with narrow registers have no `tl.dot` on a matrix engine.
    if not problem.aligned:
        return Plan(1, 2 // share, 128, 4, lanes=16)
    if problem.quantized:
        return Plan(1, (4 if wide else 2) // share, 1024, 2, lanes=16)
    return Plan(1, (4 if wide else 2) // share, 512, 4, lanes=16)
