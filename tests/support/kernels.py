"""Small kernels that many tests share."""

import inspect
from pathlib import Path

import torch
import triton
import triton.language as tl


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


@triton.jit
def norm(x, weight, out, width, eps, BLOCK: tl.constexpr):
    """Holds a whole row in registers. With 4 warps on pvc it spills at 4096 columns, and not at 1024."""
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * width + columns, columns < width
    values, scale = tl.load(x + at, inside, 0.0), tl.load(weight + columns, inside)
    tl.store(out + at, values * tl.rsqrt(tl.sum(values * values) / width + eps) * scale, inside)


def line_of(comment):
    """`file:line` of the line of the calling test's file that ends in this comment."""
    path = inspect.currentframe().f_back.f_code.co_filename
    (number,) = [n for n, line in enumerate(Path(path).read_text().splitlines(), 1) if line.endswith(f"  # {comment}")]
    return f"{path}:{number}"


def run_add(**options):
    """Launch `add`, check its result, and return the compiled kernel."""
    x, out = torch.arange(100.0), torch.zeros(100)
    kernel = add[(100,)](x, x, out, 100, **{"BLOCK": 128, **options})
    assert torch.equal(out, 2 * x)
    return kernel


def run_norm(width, rows=3, **options):
    """Launch `norm`, check its result, and return the compiled kernel."""
    x, weight = torch.randn(rows, width), torch.randn(width)
    out = torch.empty_like(x)
    kernel = norm[(rows,)](x, weight, out, width, 1e-6, triton.next_power_of_2(width), **options)
    torch.testing.assert_close(out, torch.nn.functional.rms_norm(x, (width,), weight, 1e-6))
    return kernel
