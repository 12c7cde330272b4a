"""GEGLU, SwiGLU and softmax."""

import pytest
import torch
from torch.nn.functional import linear

from ops.helpers import BF16, DEVICE, F32, check, compare, every_dtype, randn
from xpu_core_kernels import geglu
from xpu_core_kernels._lib.public import FORMULAS

INF, NAN = float("inf"), float("nan")
both_gates = pytest.mark.parametrize("op", ["geglu", "swiglu"])


@pytest.mark.parametrize("sizes", [(9, 41, 341, 4231), pytest.param((2, 2048, 2048, 4096), marks=pytest.mark.gpu)])
def test_the_geglu_mlp_that_was_wrong_on_a_max_1100(sizes):
    batch, sequence, hidden, intermediate = sizes

    def mlp(gate):
        return lambda x, w_gate, w_up, w_down: linear(gate(linear(x, w_gate), linear(x, w_up)), w_down)

    shapes = [(batch, sequence, hidden), (intermediate, hidden), (intermediate, hidden), (hidden, intermediate)]
    compare(mlp(geglu), mlp(FORMULAS["geglu"]), [randn(*shape, dtype=BF16) for shape in shapes])


@both_gates
@every_dtype
@pytest.mark.parametrize("scale", [1e-3, 30.0])
def test_gates_near_zero_and_saturated(op, dtype, scale):
    check(op, randn(37, 64, dtype=dtype, scale=scale), randn(37, 64, dtype=dtype))


@both_gates
def test_gates_of_infinities_and_nan(op):
    a = randn(37, 64, grad=False)
    a[0, :5] = torch.tensor([INF, -INF, NAN, 0.0, -1e4])
    check(op, a.requires_grad_(), randn(37, 64))


@both_gates
def test_the_halves_of_one_projection(op):
    check(op, *randn(2, 5, 2 * 1000).chunk(2, dim=-1))


@pytest.mark.parametrize(("a", "b"), [((37, 64), (64,)), ((37, 1), (1, 64)), ((), ()), ((37, 64), ())])
@pytest.mark.parametrize("b_dtype", [BF16, F32])
def test_gates_broadcast_and_promote(a, b, b_dtype):
    check("swiglu", randn(*a, dtype=BF16), randn(*b, dtype=b_dtype))


@pytest.mark.parametrize("width", [64, 70000])
def test_softmax_of_masked_large_and_special_rows(width):
    x = randn(8, width, grad=False)
    x[0, : width - 3] = -INF
    x[1] = -INF
    x[2, 5] = INF
    x[3, 7] = NAN
    x[4] += 1e4
    x[5] = torch.finfo(F32).min
    check("softmax", x.requires_grad_())


def test_softmax_of_a_scalar():
    check("softmax", torch.tensor(3.0, device=DEVICE, requires_grad=True))
