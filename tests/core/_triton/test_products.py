"""Kernels in which one matrix product feeds another, with more warps than they were written for."""

import re

import pytest
import torch
import triton
import triton.language as tl

import xpu_core
from support.stand_ins import without_native_builds
from xpu_core_l0._build.disassembler import disassemble
from xpu_core_l0._settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore:tl.make_block_ptr is deprecated")


@triton.jit
def two_products(a, b, out, rows, M: tl.constexpr, N: tl.constexpr):
    inner, column = tl.arange(0, 64), tl.arange(0, N)
    total = tl.zeros((M, N), tl.float32)
    for turn in range(2):
        left = tl.load(tl.make_block_ptr(a, (2 * M, 64), (64, 1), (turn * M, 0), (M, 64), (1, 0)))
        right = tl.load(b + turn * 4096 + inner[:, None] * 64 + column[None, :], mask=inner[:, None] < rows, other=0)
        first = tl.dot(left, right).to(left.dtype)
        total += tl.dot(tl.dot(first, tl.trans(right)).to(left.dtype), right)
    tl.store(tl.make_block_ptr(out, (M, N), (N, 1), (0, 0), (M, N), (1, 0)), total)


def launch(rows, columns):
    """Small whole numbers make every sum exact."""
    a, b = (torch.randint(-1, 2, (2, size, 64)).half() for size in (rows, 64))
    out, right = torch.empty(rows, columns), b[..., :columns].double()
    kernel = two_products[(1,)](a, b, out, 99, rows, columns, num_warps=2)
    assert torch.equal(out.double(), (a.double() @ right @ right.mT @ right).sum(0))
    return kernel


@pytest.mark.parametrize(
    ("target", "rows", "columns", "warps", "shape"),
    [
        ("bmg", 32, 64, 4, "4, 1"),
        ("bmg", 32, 64, 8, "4, 2"),
        ("bmg", 16, 32, 16, "4, 4"),
        pytest.param("pvc", 64, 16, 32, "8, 4", marks=pytest.mark.slow),
    ],
)
def test_warps_past_the_last_row_take_columns(target, rows, columns, warps, shape):
    with without_native_builds(target, check="bounds", kernels={"two_products": {"num_warps": warps}}):
        kernel = launch(rows, columns)
    assert set(re.findall(r"dpas<.*warpsPerCTA = \[(.*?)\]", kernel.asm["ttgir"])) == {shape}


def test_the_kernels_own_warps_keep_tritons_layout():
    with without_native_builds("bmg"):
        code = two_products.warmup(*[torch.float16] * 2, torch.float32, 99, 16, 32, num_warps=8, grid=(1,)).asm
    assert "warpsPerCTA = [8, 1], repCluster" in code["ttgir"]
    assert "local.zero" not in code["llir"]


@pytest.mark.skipif(not hasattr(tl, "make_tensor_descriptor"), reason="needs triton-xpu 3.7")
def test_messages_to_local_memory_carry_their_own_offsets():
    with xpu_core.activate(target="bmg", kernels={"two_products": {"num_warps": 16}}):
        binary = launch(32, 32).asm["zebin"]
    (listing,) = disassemble(binary, Settings(), 60).values()
    loads = re.findall(r"load\.slm\S*", listing)
    assert sum("[A+0x" in each for each in loads) > len(loads) / 2
