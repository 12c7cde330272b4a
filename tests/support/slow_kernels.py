"""Kernels with a known fault each, and their mended twins. A comment marks the line that a finding must name."""

import torch
import triton
import triton.language as tl

import xpu_core


@triton.jit
def activation(x):
    return x * tl.sigmoid(x) / tl.sum(x)  # helper


@triton.jit
def rows(x, out, stride, width, step, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    values = tl.load(x + tl.program_id(0) * stride + columns * step, columns < width)  # row load
    values = activation(values.to(tl.float32))  # call
    tl.store(out + tl.program_id(0) * BLOCK + columns, values)


@triton.jit
def gather(x, index, out):
    at = tl.arange(0, 1024)
    tl.store(out + at, tl.load(x + tl.load(index + at)))  # gather


@triton.jit
def indexed(table, out, n, HOW: tl.constexpr):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    if HOW == "groups":
        index = at // 32
    elif HOW == "groups of n":
        index = at // n * 3
    elif HOW == "pairs":
        index = at >> 1
    elif HOW == "clamped":
        index = tl.minimum(at, n - 1)
    else:
        index = at // 64 + (at % 64 << 6)
    tl.store(out + at, tl.load(table + index))  # indexed


@triton.jit
def accumulate(x, out, count, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for row in range(count):
        values = tl.load(x + row * BLOCK + columns)
        total += values / tl.sum(values)  # accumulate
    tl.store(out + columns, total)


@triton.jit
def product_of_pointers(a, b, out, depth, width):
    side = tl.arange(0, 32)
    total = tl.zeros((32, 32), tl.float32)
    for start in range(0, depth, 32):
        left = tl.load(a + side[:, None] * depth + start + side)  # left tile
        right = tl.load(b + (start + side)[:, None] * width + side)  # right tile
        total = tl.dot(left, right, total)
    tl.store(out + side[:, None] * 32 + side, total)


@triton.jit
def _product_of_block_pointers(a, b, out, depth, PRECISION: tl.constexpr):
    lefts = tl.make_block_ptr(a, (32, depth), (depth, 1), (0, 0), (32, 32), (1, 0))
    rights = tl.make_block_ptr(b, (depth, 32), (32, 1), (0, 0), (32, 32), (1, 0))
    total = tl.zeros((32, 32), tl.float32)
    for _ in range(0, depth, 32):
        left = tl.load(lefts)  # block load
        total = tl.dot(left, tl.load(rights), total, input_precision=PRECISION)  # dot
        lefts, rights = tl.advance(lefts, (0, 32)), tl.advance(rights, (32, 0))
    tl.store(tl.make_block_ptr(out, (32, 32), (32, 1), (0, 0), (32, 32), (1, 0)), total)


@triton.jit
def _product_of_descriptors(a, b, out, depth, PRECISION: tl.constexpr):
    lefts = tl.make_tensor_descriptor(a, (32, depth), (depth, 1), (32, 32))
    rights = tl.make_tensor_descriptor(b, (depth, 32), (32, 1), (32, 32))
    total = tl.zeros((32, 32), tl.float32)
    for turn in range(depth // 32):
        left = lefts.load((0, turn * 32))  # block load
        total = tl.dot(left, rights.load((turn * 32, 0)), total, input_precision=PRECISION)  # dot
    tl.make_tensor_descriptor(out, (32, 32), (32, 1), (32, 32)).store((0, 0), total)


HAS_DESCRIPTORS = hasattr(tl, "make_tensor_descriptor")
product = _product_of_descriptors if HAS_DESCRIPTORS else _product_of_block_pointers


@triton.jit
def column_sums(x, out, count, IN_LOOP: tl.constexpr):
    down, across = tl.arange(0, 16), tl.arange(0, 128)
    partial, total = tl.zeros((16, 128), tl.float32), tl.zeros((128,), tl.float32)
    for turn in range(count):
        tile = tl.load(x + (turn * 16 + down)[:, None] * 128 + across)
        if IN_LOOP:
            total += tl.sum(tile, 0)  # column sum
        else:
            partial += tile
    tl.store(out + across, total if IN_LOOP else tl.sum(partial, 0))


@triton.jit
def transpose_sum(x, y, count, IN_LOOP: tl.constexpr):
    side = tl.arange(0, 64)
    at = side[:, None] * 64 + side
    total = tl.zeros((64, 64), tl.float32)
    for turn in range(count):
        total += tl.load(x + turn * 4096 + at)
        if IN_LOOP:
            tl.store(y + at, tl.trans(total))  # transpose
    if not IN_LOOP:
        tl.store(y + at, tl.trans(total))


HALF, FLOAT = torch.zeros(64, dtype=torch.bfloat16), torch.zeros(64)


def location(mark):
    with open(__file__) as source:
        numbers = [number for number, line in enumerate(source, 1) if line.endswith(f"  # {mark}\n")]
    return f"{__file__}:{numbers[-1 if HAS_DESCRIPTORS else 0]}"  # the two products have the same marks


def build(kernel, *arguments, target="bmg", settings=None, **options):
    """The report of one profiled build. Nothing is launched, so the tensors need only their types."""
    with xpu_core.activate(**{"target": target, "build_only": True, "profile": True, **(settings or {})}) as runtime:
        kernel[(1,)](*arguments, **options)
    return runtime.report()


def profile(*arguments, **options):
    (record,) = build(*arguments, **options).kernels
    assert record.profile, record.notes
    return record.profile
