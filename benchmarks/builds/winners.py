"""Where configs that won on real Intel GPUs lie in our ranking, and in two simple ones.

    python benchmarks/builds/winners.py b70-moe=FILE b60-moe=FILE b70-mamba=FILE

Each file is a project's own JSON of winners by batch size; docs/benchmarks-builds.md names them. The kernels here are
ours, with the same tiles, loop and accesses as those that were tuned. Nothing is built: this is the ranking's order
before it looks at any machine code.
"""

import dataclasses
import itertools
import json
import statistics
import sys
from pathlib import Path

import torch
import triton
import triton.language as tl

import xpu_core


@triton.jit
def experts(
    x, weights, out, tokens, expert_of, width, depth, count, top_k,
    BLOCK_SIZE_M: tl.constexpr, BLOCK_SIZE_N: tl.constexpr, BLOCK_SIZE_K: tl.constexpr,
):  # fmt: skip
    """A block of gathered tokens times a stretch of their expert's weights."""
    block, stretch = tl.program_id(0), tl.program_id(1)
    slots = tl.load(tokens + block * BLOCK_SIZE_M + tl.arange(0, BLOCK_SIZE_M))[:, None]
    columns, steps = stretch * BLOCK_SIZE_N + tl.arange(0, BLOCK_SIZE_N)[None, :], tl.arange(0, BLOCK_SIZE_K)
    own = weights + tl.load(expert_of + block) * width * depth + columns * depth
    total = tl.zeros((BLOCK_SIZE_M, BLOCK_SIZE_N), tl.float32)
    for start in range(0, depth, BLOCK_SIZE_K):
        left = tl.load(x + slots // top_k * depth + start + steps[None, :], slots < count, 0.0)
        total = tl.dot(left, tl.load(own + start + steps[:, None]), total)
    tl.store(out + slots * width + columns, total.to(out.dtype.element_ty), slots < count)


@triton.jit
def state_update(state, x, step, decay, b, c, out, BLOCK_SIZE_M: tl.constexpr):
    """One token's update of some of a head's 64 rows of 128 states."""
    head, columns = tl.program_id(1), tl.arange(0, 128)[None, :]
    rows = head * 64 + tl.program_id(0) * BLOCK_SIZE_M + tl.arange(0, BLOCK_SIZE_M)
    at, size = state + rows[:, None] * 128 + columns, tl.log(1 + tl.exp(tl.load(step + head).to(tl.float32)))
    added = tl.load(x + rows).to(tl.float32)[:, None] * size * tl.load(b + head * 128 + columns).to(tl.float32)
    new = tl.load(at) * tl.exp(size * tl.load(decay + head)) + added
    tl.store(at, new)
    tl.store(out + rows, tl.sum(new * tl.load(c + head * 128 + columns).to(tl.float32), 1).to(out.dtype.element_ty))


HALF, FLOAT, INDEX = (torch.zeros(4, dtype=dtype) for dtype in (torch.bfloat16, torch.float32, torch.int32))
TILES = {"BLOCK_SIZE_M": (16, 32, 64, 128, 256), "BLOCK_SIZE_N": (32, 64, 128, 256)}


def launch_experts(width, depth, top_k):
    def launch(kernel, batch):
        def grid(meta):
            rows, count = meta["BLOCK_SIZE_M"], batch * top_k
            padded = min(count + 64 * (rows - 1), count * rows)  # each of 64 experts pads its last block
            return triton.cdiv(padded, rows), triton.cdiv(2 * width, meta["BLOCK_SIZE_N"])

        kernel[grid](HALF, HALF, HALF, INDEX, INDEX, 2 * width, depth, 16 * batch * top_k, top_k)

    return launch


def launch_state_update(kernel, heads):
    kernel[lambda meta: (64 // meta["BLOCK_SIZE_M"], heads)](FLOAT, HALF, HALF, FLOAT, HALF, HALF, HALF)


#: A kernel, its launch, the GPU's Xe cores, the space that is ranked, and options that the search had fixed.
SETS = {
    "b70-moe": (
        experts,
        launch_experts(1024, 2048, 8),
        32,
        TILES | {"BLOCK_SIZE_K": (32, 64, 128), "num_warps": (4, 8, 16)},
        {"grf_mode": "256"},
    ),
    "b60-moe": (
        experts,
        launch_experts(896, 1280, 6),
        20,
        TILES | {"BLOCK_SIZE_K": (64, 128, 256), "num_warps": (4, 8)},
        {},
    ),
    "b70-mamba": (
        state_update,
        launch_state_update,
        32,
        {"BLOCK_SIZE_M": (4, 8, 16, 32, 64), "num_warps": (1, 2, 4, 8)},
        {},
    ),
}


class RankedError(xpu_core.XpuCoreError):
    """Carries the ranking out of the launch, before anything is built."""


class Observer:
    def __init__(self, cores):
        self.cores = cores

    @xpu_core.hookimpl
    def xpu_target(self, target):
        return dataclasses.replace(target, cores=self.cores)

    @xpu_core.hookimpl(wrapper=True)
    def xpu_rank_configs(self):
        raise RankedError([rank.candidate.values for rank in (yield)])


def places(name, winners):
    """For each winner, the share of the space that lies before it or is it, in each order."""
    kernel, launch, cores, space, fixed = SETS[name]
    listed = list(itertools.product(*space.values()))
    configs = []
    for values in listed:
        *blocks, (_, num_warps) = zip(space, values, strict=True)
        configs.append(triton.Config(dict(blocks) | fixed, num_warps=num_warps))
    orders = {"first config": listed, "most warps": sorted(listed, key=lambda values: -values[-1])}
    with xpu_core.activate(device="cpu", target="bmg", plugins=[Observer(cores)], retune=True):
        for batch, winner in winners.items():
            try:
                launch(triton.autotune(configs, [])(kernel), int(batch))
            except RankedError as ranked:
                orders["ours"] = [tuple(values[key] for key in space) for values in ranked.args[0]]
            own = tuple(winner[key] for key in space)
            yield {order: (each.index(own) + 1) / len(each) for order, each in orders.items()}


def main():
    print("| Winners | Count | Ours: in the best quarter, median place | First config | Most warps |")
    print("|---|---|---|---|---|")
    for name, path in (argument.split("=", 1) for argument in sys.argv[1:]):
        winners = {batch: each for batch, each in json.loads(Path(path).read_text()).items() if batch.isdecimal()}
        found = list(places(name, winners))
        shares = ([each[order] for each in found] for order in ("ours", "first config", "most warps"))
        cells = [f"{sum(share <= 0.25 for share in each)}, {statistics.median(each):.0%}" for each in shares]
        print(f"| {name} | {len(found)} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
