"""Graphs that update what they read, and others that Inductor and Intel's Triton get wrong between them."""

import copy

import pytest
import torch
from torch.testing import assert_close

import xpu_core


@pytest.fixture(autouse=True, params=[None, "bmg"], ids=["cpu", "bmg"])
def runtime(request, no_cpp):
    with xpu_core.activate(device="cpu", target=request.param) as runtime:
        yield runtime


class RunningAverage(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.ones(16, 1))

    def forward(self, x):
        self.average.lerp_(x.pow(2).mean(1, True), 0.1)
        return x * self.average.rsqrt()


def test_a_running_average():
    ours, x = RunningAverage(), torch.randn(16, 4096) * 3
    theirs = copy.deepcopy(ours)
    assert_close((torch.compile(ours)(x), ours.average), (theirs(x), theirs.average))


def test_a_rows_value_is_read_before_it_is_updated():
    def step(x, count):
        y = x * torch.rsqrt((x * x).mean(1, True)) + count[:, None]
        return y, count.add_(1)

    x = torch.randn(64, 64)
    assert_close(torch.compile(step)(x, torch.zeros(64)), step(x, torch.zeros(64)))


def test_a_remainder_by_a_tensor_that_does_not_fill_the_last_block():
    a, b = torch.randint(-9, 9, (10, 5)), torch.randint(1, 9, (5, 10, 5))
    assert_close(torch.compile(lambda a, b: (a % b, a // b))(a, b), (a % b, a // b))


def test_a_float64_scalar_is_updated():
    def step(total, x, scale):
        total.add_(1)
        return x.clamp(max=scale)

    compiled, total = torch.compile(step), torch.zeros((), dtype=torch.float64)
    for scale in (0.5, 0.25, 0.125):  # Dynamo makes a symbol of the second, and then a constant again
        assert compiled(total, torch.ones(3), scale).tolist() == [scale] * 3
    assert total == 3


def test_casts_to_float8_and_back():
    def narrow(x):
        return x.to(torch.float8_e5m2), x.clamp(-448, 448).to(torch.float8_e4m3fn)

    def widen(codes):
        return [each.float() for each in codes]

    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    assert_close(torch.compile(widen)(torch.compile(narrow)(x)), widen(narrow(x)), rtol=0, atol=0, equal_nan=True)


def test_a_thin_product_of_integers_keeps_their_dtype():
    def products(a, b):
        return (
            a @ b,
            torch.bmm(a[None], b[None]),
            torch.addmm(a[:, :1], a, b),
            torch.einsum("ij,j", a.expand(3, 5), b[:, 0]),
        )

    a, b = torch.randint(99, (1, 5), dtype=torch.uint8), torch.randint(99, (5, 1), dtype=torch.uint8)
    assert_close(torch.compile(products)(a, b), products(a, b))


def test_an_empty_tensor_has_no_mean():
    assert torch.stack(torch.compile(lambda x: torch.var_mean(x, correction=0))(torch.ones(0, 8))).isnan().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8], ids=str)
def test_scatters_that_add_a_type_with_no_atomics(dtype):
    def scatter(x, index):
        return x.scatter_add(1, index, x) + 1, x.scatter_reduce(1, index, x, "sum"), x.index_add(1, index[0], x)

    x, index = torch.randint(4, (3, 20)).to(dtype), torch.randint(20, (3, 20))
    assert_close(torch.compile(scatter)(x, index), scatter(x, index))
