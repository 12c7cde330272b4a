"""CPU time of warm launches on the CPU device, as JSON. To compare two checkouts, run it in each.

python benchmarks/cpu_device.py [--target bmg] [--check bounds]
"""

import argparse
import json
import time

import torch
import triton
import triton.language as tl

import xpu_core


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


@triton.jit
def swish(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < n).to(tl.float32)
    tl.store(out + at, values * tl.sigmoid(values), at < n)


@triton.jit
def softmax(x, out, width, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * width + at, at < width, float("-inf"))
    weights = tl.exp(row - tl.max(row))
    tl.store(out + tl.program_id(0) * width + at, weights / tl.sum(weights), at < width)


@triton.jit
def row_sums(x, out, width, BLOCK: tl.constexpr):
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        total += tl.load(x + tl.program_id(0) * width + at, at < width, 0.0)
    tl.store(out + tl.program_id(0), tl.sum(total))


@triton.jit
def matmul(a, b, c, size, TILE: tl.constexpr):
    rows, columns = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, size, 32):
        depth = start + tl.arange(0, 32)
        total += tl.dot(tl.load(a + rows[:, None] * size + depth), tl.load(b + depth[:, None] * size + columns))
    tl.store(c + rows[:, None] * size + columns, total)


def launches():
    x, out = torch.randn(2**22), torch.zeros(2**22)
    narrow, narrow_out, half = x.bfloat16(), out.bfloat16(), x.half()
    return {
        "add, 1024": lambda: add[(1,)](x, x, out, 1024, 1024),
        "add, 4M": lambda: add[(4096,)](x, x, out, 2**22, 1024),
        "add, 4M ragged": lambda: add[(4096,)](x, x, out, 2**22 - 1, 1024),
        "swish in bfloat16, 4M": lambda: swish[(4096,)](narrow, narrow_out, 2**22, 1024),
        "softmax, 8 x 128": lambda: softmax[(8,)](x, out, 128, 128),
        "softmax, 1024 x 4096": lambda: softmax[(1024,)](x, out, 4096, 4096),
        "row sums, 1024 x 4096": lambda: row_sums[(1024,)](x, out, 4096, 1024),
        "matmul in float16, 64": lambda: matmul[(2, 2)](half, half, out, 64, 32),
        "matmul in float16, 512": lambda: matmul[(8, 8)](half, half, out, 512, 64),
        "matmul in float32, 512": lambda: matmul[(8, 8)](x, x, out, 512, 64),
    }


def microseconds(launch):
    """The least of five rounds, over all of the process's threads."""
    launch()
    began = time.process_time()
    while time.process_time() - began < 1.5:  # until its arithmetic has been fused
        launch()
    rounds = []
    for _ in range(5):
        began, count = time.process_time(), 0
        while (spent := time.process_time() - began) < 0.05:
            launch()
            count += 1
        rounds.append(spent / count)
    return round(min(rounds) * 1e6)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--target")
    parser.add_argument("--check", default=())
    with xpu_core.activate(device="cpu", **vars(parser.parse_args())):
        print(json.dumps({name: microseconds(launch) for name, launch in launches().items()}))
