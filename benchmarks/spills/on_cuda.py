"""What the `fit` and `measure` policies do to the time of kernels that spill on an NVIDIA GPU.

Half are Liger's, on rows that are wider than its warps suit. The others are written as a first draft would be.
"""

import statistics
import sys
import tempfile

import torch
import triton
import triton.language as tl
from liger_kernel.ops import fused_add_rms_norm, geglu, layer_norm, rms_norm, swiglu

import xpu_core

ROWS, ROUNDS = 2048, 3
POLICIES = ("spill", "fit", "measure")  # on CUDA, spill leaves a kernel as written


@triton.jit
def softmax(x, out, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    values = tl.load(x + at).to(tl.float32)
    powers = tl.exp(values - tl.max(values))
    tl.store(out + at, powers / tl.sum(powers))


@triton.jit
def normalise(x, out, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    values = tl.load(x + at).to(tl.float32)
    centred = values - tl.sum(values) / WIDTH
    tl.store(out + at, centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH))


@triton.jit
def running_sum(x, out, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    tl.store(out + at, tl.cumsum(tl.load(x + at).to(tl.float32)))


@triton.jit
def matmul(a, b, out, SIZE: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    rows, columns = tl.program_id(0) * M + tl.arange(0, M), tl.program_id(1) * N + tl.arange(0, N)
    total = tl.zeros((M, N), tl.float32)
    for start in range(0, SIZE, 32):
        depth = start + tl.arange(0, 32)
        left = tl.load(a + rows[:, None] * SIZE + depth[None, :])
        total = tl.dot(left, tl.load(b + depth[:, None] * SIZE + columns[None, :]), total)
    tl.store(out + rows[:, None] * SIZE + columns[None, :], total)


def random(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def by_rows(kernel, width, **options):
    x, out = random(ROWS, width), random(ROWS, width)
    return lambda: (kernel[(ROWS,)](x, out, width, **options), out)[1]


def square_product(size, m, n, **options):
    a, b, out = random(size, size), random(size, size), random(size, size)
    return lambda: (matmul[(size // m, size // n)](a, b, out, size, m, n, **options), out)[1]


def liger(function, *shapes, extra=()):
    """Forward and backward. Only the time of the kernels that spill as written is counted."""
    inputs = [random(*shape).requires_grad_() for shape in shapes]
    gradient = random(*shapes[0])

    def call():
        outputs = function.apply(*(tensor.clone() for tensor in inputs), *extra)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        return torch.autograd.grad(outputs, inputs, [gradient.clone() for _ in outputs])[0]

    return call


def cases():
    def shapes(width, matrices, rows):
        return [(ROWS, width)] * matrices + [(width,)] * rows

    yield "Liger, 32768 columns", liger(rms_norm.LigerRMSNormFunction, *shapes(32768, 1, 1), extra=[1e-6])
    yield "Liger, 16384 columns", liger(layer_norm.LigerLayerNormFunction, *shapes(16384, 1, 2), extra=[1e-6])
    function = fused_add_rms_norm.LigerFusedAddRMSNormFunction
    yield "Liger, 32768 columns", liger(function, *shapes(32768, 2, 1), extra=[1e-6])
    yield "Liger, 65536 columns", liger(geglu.LigerGELUMulFunction, *shapes(65536, 2, 0))
    yield "Liger, 65536 columns", liger(swiglu.LigerSiLUMulFunction, *shapes(65536, 2, 0))
    yield "32768 columns", by_rows(softmax, 32768, num_warps=4)
    yield "16384 columns, maxnreg 32", by_rows(softmax, 16384, num_warps=8, maxnreg=32)
    yield "32768 columns", by_rows(normalise, 32768, num_warps=4)
    yield "32768 columns", by_rows(running_sum, 32768, num_warps=4)
    yield "4096 cubed, tile 128x256", square_product(4096, 128, 256, num_warps=4)
    yield "4096 cubed, tile 256x256", square_product(4096, 256, 256, num_warps=8)


def device_times(call):
    """Median milliseconds on the device for each kernel name."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(10):
            call()
        torch.cuda.synchronize()
    times = {}
    for event in profile.events():
        times.setdefault(event.name, []).append(event.device_time / 1e3)
    return {name: statistics.median(samples) for name, samples in times.items()}


def compare(call, cache_dir):
    """For each policy: its records by kernel name, and each kernel's times. Policies take turns."""
    records, times, expected = {}, {policy: [] for policy in POLICIES}, None
    for policy in POLICIES * ROUNDS:
        with xpu_core.activate(device="cuda", policy=policy, cache_dir=cache_dir) as runtime:
            result = call().float()
            expected = result if expected is None else expected
            if not (result - expected).norm() <= torch.finfo(torch.bfloat16).eps * expected.norm():
                sys.exit(f"The result changed under {policy}")
            times[policy].append(device_times(call))
        records[policy] = {kernel.name: kernel for kernel in runtime.report().kernels}
    return records, times


def main():
    print(torch.cuda.get_device_name(), "with Triton", triton.__version__)
    print("| Kernel | Case | As written | ms | fit | Time | measure | Time |\n" + "|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as cache_dir:
        for case, call in cases():
            records, times = compare(call, cache_dir)
            for name in (name for name, kernel in records["spill"].items() if kernel.spill_bytes):
                cells, base = [f"`{name}`", case], statistics.median(run[name] for run in times["spill"])
                for policy in POLICIES:
                    kernel, ms = records[policy][name], statistics.median(run[name] for run in times[policy])
                    cells.append(f"{kernel.num_warps} x {kernel.grf}, {kernel.spill_bytes}")
                    cells.append(f"{ms:.3f}" if policy == "spill" else f"{ms / base:.2f}x")
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
