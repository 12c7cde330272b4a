"""Attention over a cache, and the write of a new token to it."""

import functools

import pytest
import torch
from torch.nn import functional

from ops.decoding import at, cache, compare, new, norm
from ops.helpers import BF16, DEVICE, F16, F32, assert_identical, every_dtype
from xpu_core_kernels import InputError, InputTypeError, UnsupportedError, attention
from xpu_core_kernels._lib.device import device_of
from xpu_core_kernels._lib.public import FORMULAS
from xpu_core_kernels._ops.attention.append import append_formula, append_to_cache
from xpu_core_kernels._ops.attention.cached import launch

slow = pytest.mark.slow
check = functools.partial(compare, attention, FORMULAS["attention"])


@pytest.fixture(params=[1, 64], ids=["whole", "split"])
def _cores(request, monkeypatch):
    monkeypatch.setattr(device_of(new(1)), "cores", request.param)


def test_the_formula_is_pytorchs_attention_over_the_window():
    q, keys, values = cache(dtype=F32)
    expected = functional.scaled_dot_product_attention(q, keys[:, :, 31:51], values[:, :, 31:51], enable_gqa=True)
    torch.testing.assert_close(FORMULAS["attention"](q, keys, values, at(50), window=20), expected)
    ring = [each[:, :, 31:51].roll(31, 2) for each in (keys, values)]
    torch.testing.assert_close(FORMULAS["attention"](q, *ring, at(50)), expected)


@every_dtype
@pytest.mark.usefixtures("_cores")
def test_each_sequence_sees_its_own_length(dtype):
    check(*cache(5, dtype=dtype), at(0, 15, 16, 69, -1))


@pytest.mark.usefixtures("_cores")
@pytest.mark.parametrize("window", [None, 1, 33, 1000])
def test_a_window_and_a_ring(window):
    check(*cache(4), at(20, 69, 70, 1000), window=window)


@pytest.mark.usefixtures("_cores")
def test_padding_a_cap_and_sinks():
    mask = torch.arange(70, device=DEVICE) >= at(0, 40, 70)[:, None]
    sinks = new(6, scale=3.0).index_fill_(0, at(1), -torch.inf)
    check(*cache(3), at(60), mask=mask, sinks=sinks, softcap=2.0, scale=0.5)


@pytest.mark.usefixtures("_cores")
def test_slots_outside_the_window_are_never_read():
    q, keys, values = cache()
    expected = attention(q, keys, values, at(50), window=20)
    for each in (keys, values):
        each[:, :, :31] = each[:, :, 51:] = torch.nan
    assert_identical(attention(q, keys, values, at(50), window=20), expected)


def test_a_wide_group_with_odd_heads_and_any_strides():
    q, keys, values = cache(2, 34, 2, size=21, value_size=9)
    check(q, keys.transpose(1, 2).contiguous().transpose(1, 2), values.mT.contiguous().mT, at(60).int())


@pytest.mark.usefixtures("_cores")
def test_the_matrix_products_that_cuda_takes_give_the_same(monkeypatch):
    monkeypatch.setattr(launch, "plan_for", lambda *problem: launch.Plan(True, 16, 16, 1, programs_per_core=1))
    check(*cache(), at(69, 100), mask=torch.rand(2, 70, device=DEVICE) < 0.8, sinks=new(6), softcap=2.0)


def test_no_sequences():
    check(*cache(0), at(3))


@slow
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize(("size", "value_size"), [(64, 64), (128, 128), (192, 128), (256, 256), (512, 512)])
def test_model_heads(size, value_size, dtype):
    check(*cache(2, 8, 2, 2100, size, value_size, dtype), at(2050, 300))


def appended(function):
    def call(q, k, v, keys, values, position, **options):
        keys, values = keys.clone(), values.clone()
        return function(q, k, v, keys, values, position, **options), keys, values

    return call


@pytest.mark.parametrize(
    ("dtype", "rotated", "interleaved", "normed"),
    [(BF16, 48, False, True), (F16, 16, True, False), (F32, 0, False, False)],
)
def test_a_token_is_normalised_rotated_and_written_to_its_slot_alone(dtype, rotated, interleaved, normed):
    q, keys, values = cache(3, size=48, value_size=24, dtype=dtype)
    k, v = new(3, 1, 2, 72, dtype=dtype).transpose(1, 2).split([48, 24], -1)
    options = {"q_norm": norm(48), "k_norm": norm(48, offset=1.0, casting_mode="gemma")} if normed else {}
    if rotated:
        angles = new(1 if interleaved else 3, 1, rotated, dtype=dtype)
        options |= {"cos": angles.cos(), "sin": angles.sin(), "interleaved": interleaved}
    compare(appended(append_to_cache), appended(append_formula), q, k, v, keys, values, at(0, 69, 75), **options)
    _, *written = appended(append_to_cache)(None, k, v, keys, values, at(71), **options)
    for after, before in zip(written, (keys, values), strict=True):
        assert (after != before).any(3).any(1).nonzero().tolist() == [[0, 1], [1, 1], [2, 1]]


def step(q, k, v, keys, values, position):
    return attention(append_to_cache(q, k, v, keys, values, position), keys, values, position)


def test_a_step_compiles_to_one_graph_that_writes_the_cache():
    torch.compiler.reset()
    q, keys, values = cache()
    args = q, new(2, 2, 1, 32), new(2, 2, 1, 32), keys, values, at(50)
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert_identical(appended(compiled)(*args), appended(step)(*args))


@pytest.mark.gpu
def test_a_captured_step_follows_the_position():
    gpu, (q, keys, values), position = torch.get_device_module(DEVICE), cache(), at(10)
    args = q, new(2, 2, 1, 32), new(2, 2, 1, 32), keys, values
    step(*args, position)
    graph = gpu.CUDAGraph() if DEVICE == "cuda" else gpu.XPUGraph()
    with gpu.graph(graph):
        captured = step(*args, position)
    expected = appended(step)(*args, position.fill_(66))
    graph.replay()
    assert_identical((captured, keys, values), expected)


def test_wrong_arguments_are_refused_before_any_launch():
    q, keys, values = cache()
    k, table = keys[:, :, :1], new(1, 1, 34)
    for error, message, call in [
        (InputError, "a multiple of 2", lambda: attention(q[:, :5], keys, values, at(1))),
        (InputError, "capacity", lambda: attention(q, keys, values[:, :, :9], at(1))),
        (InputError, "1 or 2", lambda: attention(q, keys, values, at(1, 2, 3))),
        (InputTypeError, "integers", lambda: attention(q, keys, values, at(1.0))),
        (InputTypeError, "torch.Tensor", lambda: attention(q, keys, values, 1)),
        (InputTypeError, "one dtype", lambda: attention(q.float(), keys, values, at(1))),
        (InputError, "booleans", lambda: attention(q, keys, values, at(1), mask=new(2, 70))),
        (InputError, "positive int", lambda: attention(q, keys, values, at(1), window=0)),
        (UnsupportedError, "no_grad", lambda: attention(q.clone().requires_grad_(), keys, values, at(1))),
        (InputError, "one slot", lambda: append_to_cache(q, keys, values, keys, values, at(1))),
        (InputError, "up to 32", lambda: append_to_cache(q, k, k, keys, values, at(1), cos=table, sin=table)),
    ]:
        with pytest.raises(error, match=message):
            call()
