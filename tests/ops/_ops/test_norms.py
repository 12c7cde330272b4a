import functools

import pytest
import torch

import xpu_core_kernels
from ops.helpers import BF16, F16, F32, arguments, assert_identical, check, compare, randn, results
from xpu_core_kernels import fused_add_rms_norm, rms_norm
from xpu_core_kernels._lib.public import FORMULAS

NORMS = ["rms_norm", "fused_add_rms_norm", "layer_norm"]


@pytest.mark.parametrize("op", NORMS[:2])
@pytest.mark.parametrize("shape", [(2, 128, 512), (5, 123, 123)])
@pytest.mark.parametrize("weighted", [True, False])
@pytest.mark.parametrize("in_place", [False, True])
def test_the_cases_that_broke_the_compiler_on_a_max_1100(op, shape, weighted, in_place):
    matrices = [randn(*shape, dtype=BF16) for _ in range(1 if op == "rms_norm" else 2)]
    weight = randn(shape[-1], dtype=BF16) if weighted else None
    ours = functools.partial(getattr(xpu_core_kernels, op), in_place=in_place)
    compare(ours, FORMULAS[op], [*matrices, weight], {"offset": 0, "casting_mode": "none"})


@pytest.mark.parametrize("casting_mode", ["llama", "gemma", "none"])
@pytest.mark.parametrize("weight_dtype", [BF16, F32])
def test_casting_modes_with_an_offset(casting_mode, weight_dtype):
    x, weight = randn(37, 64, dtype=BF16), randn(64, dtype=weight_dtype)
    check("rms_norm", x, weight, eps=1e-3, offset=1.0, casting_mode=casting_mode)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_the_norm_is_taken_of_the_rounded_sum(dtype):
    x, residual, weight = arguments("fused_add_rms_norm", rows=37, dtype=dtype)
    assert_identical(fused_add_rms_norm(x, residual, weight)[0], rms_norm(x + residual, weight))


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_llama_rounds_before_the_weight_and_gemma_after(dtype):
    x, weight = arguments("rms_norm", rows=37, dtype=dtype)
    for mode, other in (("llama", "gemma"), ("gemma", "llama")):
        y = rms_norm(x, weight, casting_mode=mode)
        assert (y == FORMULAS["rms_norm"](x, weight, casting_mode=mode)).float().mean() > 0.99
        assert (y == FORMULAS["rms_norm"](x, weight, casting_mode=other)).float().mean() < 0.9


def test_the_residual_branch_keeps_its_gradient():
    compare(
        lambda x, w: x + rms_norm(x, w),
        lambda x, w: x + FORMULAS["rms_norm"](x, w),
        arguments("rms_norm", rows=4),
        grads=[randn(4, 64, grad=False)],
    )


def test_in_place_writes_over_the_incoming_gradient_and_nothing_else():
    x, weight = arguments("rms_norm")
    grad, before = torch.randn_like(x), x.detach().clone()
    expected = results(rms_norm, [x, weight], grads=[grad])
    actual = results(rms_norm, [x, weight], {"in_place": True}, [grad])
    assert_identical(actual, expected)
    assert actual[1].data_ptr() == grad.data_ptr()
    assert_identical(x.detach(), before)


@pytest.mark.parametrize("used", [0, 1])
def test_only_one_output_of_the_fused_add_is_used(used):
    x, residual, weight = arguments("fused_add_rms_norm", rows=37)
    compare(
        lambda *args: fused_add_rms_norm(*args)[used],
        lambda *args: FORMULAS["fused_add_rms_norm"](*args)[used],
        [x, residual, weight.detach()],
    )


def test_the_residual_broadcasts_and_promotes():
    check("fused_add_rms_norm", randn(3, 12, 64, dtype=BF16), randn(12, 64), randn(64))


@pytest.mark.parametrize(("weighted", "biased"), [(True, False), (False, True), (False, False)])
def test_layer_norm_without_parameters(weighted, biased):
    check("layer_norm", randn(37, 64), randn(64) if weighted else None, randn(64) if biased else None)


@pytest.mark.parametrize("width", [64, 1000])
def test_layer_norm_of_rows_far_from_zero(width):
    check("layer_norm", randn(37, width, mean=1e4), randn(width), randn(width))


def test_layer_norm_of_constant_rows_is_the_bias():
    bias = randn(100)
    y = xpu_core_kernels.layer_norm(randn(9, 1, scale=100.0).repeat(1, 100), randn(100), bias)
    assert_identical(y, bias.expand(9, 100))


@pytest.mark.parametrize("op", NORMS)
def test_squares_that_overflow_float16(op):
    x, *rest = arguments(op, rows=37, dtype=F16)
    check(op, (x.detach() * 4000).requires_grad_(), *rest)


@pytest.mark.parametrize("op", NORMS)
def test_zero_eps_with_a_partly_filled_tile(op):
    check(op, *arguments(op, rows=37), eps=0.0)


@pytest.mark.parametrize("op", NORMS)
@pytest.mark.parametrize("value", [0.0, float("inf"), float("nan")])
def test_a_special_row_stays_in_its_row(op, value):
    args = arguments(op, rows=37)
    with torch.no_grad():
        args[0][5] = 0
        args[0][5, 3] = value
    check(op, *args)


def test_the_weight_gradient_of_many_rows():
    check("rms_norm", *arguments("rms_norm", rows=5000))
