"""Loops whose masks or comparisons Intel's Triton by itself drops wrongly, and those whose masks it may drop."""

import pytest
import torch
import triton
import triton.language as tl

from support.stand_ins import without_native_builds

needs_37 = pytest.mark.skipif(not hasattr(tl, "make_tensor_descriptor"), reason="needs triton-xpu 3.7")


@pytest.fixture(scope="module", autouse=True)
def _bmg():
    with without_native_builds("bmg"):
        yield


@triton.jit
def count_inside(ones, out, size, length, HOW: tl.constexpr):
    at, total = tl.arange(0, 32), tl.zeros((32,), tl.float32)
    inside = at < length
    for turn in range(4 if HOW == "four turns" else tl.cdiv(size, 16 if HOW == "smaller steps" else 32)):
        if HOW == "same length" or HOW == "smaller steps":
            total += tl.load(ones + turn + at, at < size - turn * 32, 0.0)
        elif HOW == "other length" or HOW == "four turns":
            total += tl.load(ones + turn + at, at < length - turn * 32, 0.0)
        elif HOW == "where":
            total += tl.where(at < size - turn * 32, tl.load(ones + turn + at), 0.0)
        elif HOW == "no result":
            tl.store(out + 32 + turn * 32 + at, tl.load(ones + turn + at, at < size - turn * 32, 0.0))
        else:
            total += tl.load(ones + turn + at, inside, 0.0)
            if HOW == "carried":
                inside = at < length - (turn + 1) * 32
    tl.store(out + at, total)


def counted(how, size, length):
    out = torch.zeros(256)
    ttir = count_inside[(1,)](torch.ones(64), out, size, length, how).asm["ttir"]
    return out.sum().item(), ttir.count("scf.for")


@pytest.mark.parametrize(
    ("how", "count"),
    [
        ("other length", 70),
        ("smaller steps", 128),
        ("four turns", 70),
        ("carried", 70),
        ("where", 128),
        ("no result", 128),
    ],
)
def test_a_mask_that_the_loops_bound_does_not_imply_stays(how, count):
    assert counted(how, 128, 70)[0] == count


@pytest.mark.parametrize(("how", "count"), [("same length", 128), pytest.param("invariant", 128, marks=needs_37)])
def test_a_plain_loop_keeps_its_copy_without_masks(how, count):
    assert counted(how, 128, 70) == (count, 2)


@triton.jit
def beyond_the_mask(ones, out):
    at, total = tl.arange(0, 32), tl.zeros((32,), tl.float32)
    for start in range(64, 256, 32):
        total += tl.where(start + at < 64, tl.load(ones + at, start + at < 64), 2.0)
    tl.store(out + at, total)


def test_a_mask_that_never_holds():
    out = torch.zeros(32)
    beyond_the_mask[(1,)](torch.ones(32), out)
    assert out.unique().tolist() == [12]


@triton.jit
def compare_counts(out, number):
    doubled, turns, nested = 1, 0, 0
    for _ in range(3):
        doubled *= 2
    for _ in range(doubled):
        turns += 1
    for _ in range(number % 5):
        for _ in range(nested + 1):
            nested += 1
    tl.store(out, doubled >= 8)
    tl.store(out + 1, turns >= 8)
    tl.store(out + 2, nested >= 15)


def test_integers_that_loops_carry_are_compared_by_their_last_values():
    out = torch.zeros(3, dtype=torch.int32)
    compare_counts[(1,)](out, 4)
    assert out.tolist() == [1, 1, 1]


@triton.jit
def assume_under_a_branch(out, number):
    if number > 5:
        tl.assume(number > 5)
        tl.store(out, 1)


def test_an_assumption_holds_only_under_its_branch():
    out = torch.zeros(1)
    assume_under_a_branch[(1,)](out, 3)
    assert not out.item()
