"""Launches that cannot be right are refused, and leave the tensors alone."""

import pytest
import torch
import triton
import triton.language as tl

import xpu_core
from support.kernels import add


@pytest.fixture
def x():
    tensor = torch.ones(16)
    yield tensor
    assert tensor.tolist() == [1] * 16


@pytest.fixture
def compiled(x):
    return add[(0,)](x, x, x, 7, BLOCK=16)


@pytest.mark.parametrize("count", [0, 3, 6, 10])
def test_a_wrong_argument_count(compiled, x, count):
    with pytest.raises(xpu_core.ArgumentError, match=r"add expects .*x, y, out, n, BLOCK"):
        compiled[(1,)](*[x] * count)


@pytest.mark.parametrize(
    ("index", "value", "message"),
    [
        (0, "text", "x .*expected a tensor"),
        (1, 1.5, "y .*expected a tensor"),
        (2, torch.ones(16, device="meta"), "out .*is on meta"),
        (3, 1.5, "n .*expected an integer"),
        (3, None, "n .*expected an integer"),
        (3, 2**31, "n .*2147483648 is outside"),
        (3, -(2**31) - 1, "n .*is outside"),
    ],
)
def test_a_wrong_argument(compiled, x, index, value, message):
    args = [x, x, x, 7, 16]
    args[index] = value
    with pytest.raises(xpu_core.ArgumentError, match=message):
        compiled[(1,)](*args)


def test_an_integer_wider_than_any_parameter(x):
    # Newer Tritons refuse it before we see it.
    with pytest.raises((xpu_core.ArgumentError, OverflowError), match=r"is outside|too large to represent"):
        add[(1,)](x, x, x, 2**70, BLOCK=16)


@pytest.mark.parametrize("grid", [(-1,), (2**31,), (1, 1, 2**40), (2**31 - 1,) * 3])
def test_a_grid_past_the_limit(x, grid):
    with pytest.raises(xpu_core.LimitError, match="grid"):
        add[grid](x, x, x, 7, BLOCK=16)


def test_a_grid_of_floats(x):
    with pytest.raises(xpu_core.ArgumentError, match="must hold integers"):
        add[(1.0,)](x, x, x, 7, BLOCK=16)


@triton.jit
def shuffle(x, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    tl.store(x + at, tl.gather(tl.load(x + at), (at * 7) % SIZE, 0))


def test_more_local_memory_than_the_target_has():
    with xpu_core.activate(target="dg2"), pytest.raises(xpu_core.LimitError, match=r"local memory.*dg2 has 65536"):
        shuffle[(1,)](torch.zeros(32768), 32768, num_warps=32)
