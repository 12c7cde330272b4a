"""The CPU time of a warm launch on the CPU device under each check, over its time with none."""

import resource
import time

import torch
import triton
import triton.language as tl

import xpu_core
import xpu_core_kernels

CHECKS = ("bounds", "uninit", "races", "reference")


@triton.jit
def add(x, y, out, width, stride, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * stride + columns, columns < width
    tl.store(out + at, tl.load(x + at, inside) + tl.load(y + at, inside), inside)


@triton.jit
def gather(x, index, out):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + at, tl.load(x + tl.load(index + at)))


@triton.jit
def matmul(a, b, out, SIZE: tl.constexpr):
    rows, columns = tl.program_id(0) * 32 + tl.arange(0, 32), tl.program_id(1) * 32 + tl.arange(0, 32)
    total = tl.zeros((32, 32), tl.float32)
    for start in range(0, SIZE, 32):
        inner = start + tl.arange(0, 32)
        total += tl.dot(tl.load(a + rows[:, None] * SIZE + inner), tl.load(b + inner[:, None] * SIZE + columns))
    tl.store(out + rows[:, None] * SIZE + columns, total)


def cases():
    x, y, out = torch.randn(3, 1024, 1024)
    index, halves = torch.randperm(x.numel()), x.bfloat16()

    def adding(rows, width, stride):
        views = [tensor.as_strided((rows, width), (stride, 1)) for tensor in (x, y, out)]
        return lambda: add[(rows,)](*views, width, stride, 1024)

    return {
        "add, 1 x 1024": adding(1, 1024, 1024),
        "add, 1024 x 1024": adding(1024, 1024, 1024),
        "add, 1024 x 999, unaligned": adding(1024, 999, 999),
        "add, 1024 x 999, views with gaps": adding(1024, 999, 1001),
        "gather, 2**20": lambda: gather[(1024,)](x, index, out),
        "rms_norm, 1024 x 1024, bfloat16": lambda: xpu_core_kernels.rms_norm(halves, halves[0]),
        "matmul, 256 cubed": lambda: matmul[(8, 8)](x, y, out, 256),
    }


def cpu_seconds():
    """Of all threads, and of the children in which `reference` runs."""
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def seconds(launch, check):
    """The least of as many launches as fit in half a second."""
    with xpu_core.activate(device="cpu", check=check):
        launch()
        times = []
        while sum(times) < 0.5:
            began = cpu_seconds()
            launch()
            times.append(cpu_seconds() - began)
    return min(times)


if __name__ == "__main__":
    print(f"| Kernel | No check, ms | {' | '.join(CHECKS)} |\n{'|---' * (2 + len(CHECKS))}|")
    for name, launch in cases().items():
        plain, *checked = (seconds(launch, check) for check in ((), *CHECKS))
        print(f"| {name} | {plain * 1e3:.2f} | {' | '.join(f'{each / plain:.1f}x' for each in checked)} |", flush=True)
