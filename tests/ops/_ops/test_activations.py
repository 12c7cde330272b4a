"""The gated units, squared ReLU and softmax."""

import functools

import pytest
import torch
from torch.nn.functional import linear

import xpu_core_kernels
from ops.helpers import BF16, DEVICE, F32, assert_identical, check, compare, every_dtype, randn, results
from xpu_core_kernels import InputError, InputTypeError, geglu, swiglu
from xpu_core_kernels._lib.public import FORMULAS

INF, NAN = float("inf"), float("nan")
both_gates = pytest.mark.parametrize("op", ["geglu", "swiglu"])
GPT_OSS = {"limit": 7.0, "alpha": 1.702, "offset": 1.0}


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


@pytest.mark.parametrize("dtype", [F32, pytest.param(BF16, marks=pytest.mark.slow)])
@pytest.mark.parametrize("scale", [1e-3, 1.0, 30.0])
@pytest.mark.parametrize(("op", "options"), [("geglu", {"approximate": "none"}), ("swiglu", GPT_OSS)])
def test_the_other_gates(op, options, scale, dtype):
    check(op, randn(37, 64, dtype=dtype, scale=scale), randn(37, 64, dtype=dtype, scale=scale), **options)


def test_clamps_pass_nan_and_the_gradient_at_the_limit():
    values = torch.tensor([INF, -INF, NAN, 7.0, -7.0, 7.5, -7.5, 0.0], device=DEVICE)
    a, b = (each.clone().requires_grad_() for each in torch.meshgrid(values, values, indexing="ij"))
    check("swiglu", a, b, **GPT_OSS)


@pytest.mark.parametrize("shape", [(37, 128), (2, 5, 2000), (2000,), (5, 82), (0, 128), (5, 0)])
def test_a_packed_gate_and_up(shape):
    check("swiglu", randn(*shape))


def test_a_packed_slice_or_transpose():
    check("swiglu", randn(2, 5, 256)[..., 64:192])
    check("swiglu", randn(128, 5).t())


def test_a_packed_gradient_is_written_once():
    packed = randn(37, 128)
    y = swiglu(packed)
    dy = torch.ones_like(y)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        torch.autograd.grad(y, packed, dy)
    called = {event.name for event in profiler.events()}
    assert "aten::empty_like" in called
    assert not called & {"aten::cat", "aten::copy_", "aten::zeros", "aten::add"}


@pytest.mark.parametrize("width", [64, 1000, pytest.param(41, marks=pytest.mark.slow)])
def test_the_even_and_odd_columns_of_one_projection(width):
    both = randn(2, 5, 2 * width + 8, scale=5.0)[..., : 2 * width]
    check("swiglu", both[..., ::2], both[..., 1::2], **GPT_OSS)
    check("swiglu", both[..., 1::2], both[..., ::2], **GPT_OSS)


def test_options_compile_to_one_graph():
    function, args = functools.partial(swiglu, **GPT_OSS), [randn(6, 128, scale=5.0)]
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_identical(results(compiled, args), results(function, args))


@pytest.mark.parametrize(
    ("op", "shape", "options", "error", "message"),
    [
        ("swiglu", (4, 7), {}, InputError, "an even last dimension"),
        ("geglu", (), {}, InputError, "no dimensions"),
        ("geglu", (4, 8), {"approximate": "erf"}, InputError, '"tanh" or "none"'),
        ("swiglu", (4, 8), {"limit": -1}, InputError, "not negative"),
        ("swiglu", (4, 8), {"alpha": torch.ones(())}, InputTypeError, "a Python number"),
    ],
)
def test_refusals_of_the_gates(op, shape, options, error, message):
    with pytest.raises(error, match=message):
        getattr(xpu_core_kernels, op)(randn(*shape), **options)


def test_squared_relu_of_infinities_nan_and_a_scalar():
    check("relu_squared", torch.tensor([INF, -INF, NAN, 0.0, -1.0, 3.0] * 3, device=DEVICE, requires_grad=True))
    check("relu_squared", torch.tensor(3.0, device=DEVICE, requires_grad=True))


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
