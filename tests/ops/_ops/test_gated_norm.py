import functools

import pytest
import torch
from torch.func import functional_call
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated
from transformers.models.zamba2.modeling_zamba2 import Zamba2RMSNormGated

import xpu_core
from ops.helpers import BF16, DEVICE, F32, arguments, assert_identical, check, compare, every_dtype, randn, results
from xpu_core_kernels import InputError, InputTypeError, gated_rms_norm

OP = "gated_rms_norm"
both_orders = pytest.mark.parametrize("first", [True, False], ids=["norm first", "gate first"])


@pytest.mark.parametrize(
    ("module", "options"),
    [
        (Qwen3NextRMSNormGated(192), {}),
        (Zamba2RMSNormGated(192, 192), {"norm_before_gate": False}),
        (Zamba2RMSNormGated(192, 64), {"norm_before_gate": False, "group_size": 64}),
    ],
    ids=["qwen3_next", "one group", "three groups"],
)
def test_matches_hugging_face(module, options):
    def theirs(x, gate, weight):
        return functional_call(module, {"weight": weight}, (x, gate))

    compare(functools.partial(gated_rms_norm, **options), theirs, arguments(OP, rows=37, width=192))


@both_orders
@pytest.mark.parametrize(("groups", "size"), [(3, 64), (5, 101), (2, 1000)])
def test_each_group_has_its_own_mean(groups, size, first):
    x, gate, weight = arguments(OP, rows=19, width=groups * size)
    x.detach()[:, :size] *= 100
    check(OP, x, gate, weight, group_size=size, norm_before_gate=first)


@pytest.mark.slow
@both_orders
@every_dtype
@pytest.mark.parametrize("target", [None, "pvc"])
@pytest.mark.parametrize(
    ("groups", "size"), [(4, 128), (8, 1024), (2, 3584), (3, 1001), (4, 1002), (5, 33), (2, 20001)]
)
def test_the_groups_of_models(groups, size, target, dtype, first):
    with xpu_core.activate(**({"target": target} if target and DEVICE == "cpu" else {})):
        check(OP, *arguments(OP, 19, groups * size, dtype), group_size=size, norm_before_gate=first)


@pytest.mark.parametrize("size", [64, pytest.param(1000, marks=pytest.mark.slow)])
def test_no_gate_or_no_weight(size):
    x, gate, weight = arguments(OP, rows=19, width=2 * size)
    check(OP, x, None, weight, group_size=size)
    check(OP, x, gate, None, group_size=size, norm_before_gate=False)


def test_a_gate_that_is_a_slice_of_a_projection_or_broadcasts():
    x, weight = randn(2, 9, 128), randn(128)
    check(OP, x, randn(2, 9, 328)[..., 8:136], weight, group_size=64)
    check(OP, x, randn(9, 1), weight, group_size=64)


def test_the_result_has_the_dtype_of_x():
    check(OP, randn(19, 64, dtype=BF16), randn(19, 64, dtype=F32), randn(64, dtype=F32), norm_before_gate=False)


@pytest.mark.parametrize("scale", [1e-3, 30.0])
def test_gates_near_zero_and_saturated(scale):
    check(OP, randn(37, 64), randn(37, 64, scale=scale), randn(64), 0.0)


def test_options_compile_to_one_graph():
    x, _, weight = arguments(OP, width=128)
    function, args = functools.partial(gated_rms_norm, group_size=64), [x, None, weight]
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_identical(results(compiled, args), results(function, args))


@pytest.mark.parametrize(
    ("size", "error", "message"),
    [
        (48, InputError, "a divisor of the last dimension, 64"),
        (0, InputError, "a divisor"),
        (8.0, InputTypeError, "int"),
    ],
)
def test_wrong_group_sizes(size, error, message):
    with pytest.raises(error, match=message):
        gated_rms_norm(*arguments(OP), group_size=size)
