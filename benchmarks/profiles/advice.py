"""Whether following a finding's advice speeds a kernel up on an NVIDIA GPU.

With no such GPU, it shows the findings of the same launches for `bmg` instead.
"""

import torch
import triton
import triton.language as tl
from triton.testing import do_bench

import xpu_core

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROWS, SIDE, TURNS = 8192, 4096, 16


@triton.jit
def silu(x, out, stride, width, step, BLOCK: tl.constexpr):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + tl.program_id(0) * stride + columns * step, columns < width).to(tl.float32)
    tl.store(out + tl.program_id(0) * stride + columns, values * tl.sigmoid(values), columns < width)


@triton.jit
def sum_of_shares(x, out, turns, WIDTH: tl.constexpr):
    columns, total = tl.arange(0, WIDTH), tl.zeros((WIDTH,), tl.float32)
    for turn in range(turns):
        values = tl.load(x + (tl.program_id(0) * turns + turn) * WIDTH + columns)
        total += values / tl.sum(values)
    tl.store(out + tl.program_id(0) * WIDTH + columns, total)


@triton.jit
def matmul(a, b, out, size, PRECISION: tl.constexpr, BLOCKED: tl.constexpr):
    top, left, side = tl.program_id(0) * 64, tl.program_id(1) * 64, tl.arange(0, 64)
    lefts = tl.make_block_ptr(a, (size, size), (size, 1), (top, 0), (64, 32), (1, 0))
    rights = tl.make_block_ptr(b, (size, size), (size, 1), (0, left), (32, 64), (1, 0))
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, size, 32):
        if BLOCKED:
            first, second = tl.load(lefts), tl.load(rights)
            lefts, rights = tl.advance(lefts, (0, 32)), tl.advance(rights, (32, 0))
        else:
            depth = start + tl.arange(0, 32)
            first = tl.load(a + (top + side)[:, None] * size + depth)
            second = tl.load(b + depth[:, None] * size + left + side)
        total = tl.dot(first, second, total, input_precision=PRECISION)
    tl.store(tl.make_block_ptr(out, (size, size), (size, 1), (top, left), (64, 64), (1, 0)), total)


@triton.jit
def column_sums(x, out, turns, IN_LOOP: tl.constexpr):
    down, across = tl.arange(0, 16), tl.arange(0, 128)
    partial, total = tl.zeros((16, 128), tl.float32), tl.zeros((128,), tl.float32)
    for turn in range(turns):
        tile = tl.load(x + ((tl.program_id(0) * turns + turn) * 16 + down)[:, None] * 128 + across)
        if IN_LOOP:
            total += tl.sum(tile, 0)
        else:
            partial += tile
    tl.store(out + tl.program_id(0) * 128 + across, total if IN_LOOP else tl.sum(partial, 0))


def cases():
    """A kind, its cause and the change, then the launch before and after."""
    halves, floats = (torch.ones(2, ROWS * SIDE * 2, device=DEVICE, dtype=each) for each in (torch.bfloat16, None))

    def rows(start=0, stride=SIDE + 16, width=SIDE, step=1, block=1024, warps=4):
        x, out = halves[:, start:]
        return lambda: silu[(ROWS, SIDE // block)](x, out, stride, width, step, block, num_warps=warps)

    def shares(width, warps):
        return lambda: sum_of_shares[(floats.shape[1] // TURNS // width,)](*floats, TURNS, width, num_warps=warps)

    def product(x, precision="ieee", blocked=True):
        return lambda: matmul[(SIDE // 64, SIDE // 64)](x[0], x[0], floats[1], SIDE, precision, blocked, num_warps=8)

    def sums(turns, in_loop):
        return lambda: column_sums[(floats.shape[1] // turns // 2048,)](*floats, turns, in_loop)

    yield "spill", "16384 columns: 4 warps to 32", shares(16384, 4), shares(16384, 32)
    yield "spill", "8192 columns: 4 warps to 16", shares(8192, 4), shares(8192, 16)
    yield "narrow_access", "unaligned tensors: align them", rows(start=1), rows()
    yield "narrow_access", "odd row stride: pad the rows", rows(stride=SIDE + 1), rows()
    yield "narrow_access", "odd mask bound: pad the size", rows(width=SIDE - 1), rows()
    yield "narrow_access", "elements a stride apart: make them adjacent", rows(step=2), rows()
    yield "narrow_access", "small block: 8 warps to 1", rows(block=256, warps=8), rows(block=256, warps=1)
    yield "no_dpas", "float32 to tf32", product(floats), product(floats, "tf32")
    yield "no_dpas", "float32 to bfloat16", product(floats), product(halves)
    yield "no_block_io", "pointers to block pointers", product(halves, blocked=False), product(halves)
    yield "layout_conversion", "reduce after a loop of 16 turns", sums(16, True), sums(16, False)
    yield "layout_conversion", "reduce after a loop of 256 turns", sums(256, True), sums(256, False)


def findings(launch):
    with xpu_core.activate(target="bmg", build_only=True, profile=True) as runtime:
        launch()
    return sorted({finding.kind for finding in runtime.report().kernels[0].profile.findings})


if __name__ == "__main__":
    for kind, change, *launches in cases():
        if DEVICE == "cuda":
            before, after = (do_bench(launch, return_mode="median") for launch in launches)
            print(f"| `{kind}` | {change} | {before:.3f} | {after:.3f} | {before / after:.2f}x |")
        else:
            print(kind, change, *map(findings, launches), sep="\t")
