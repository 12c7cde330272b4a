"""The gated feed-forward blocks, which compute their product again instead of saving it."""

import functools
import itertools

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.functional import gelu, linear, silu
from torch.utils.checkpoint import checkpoint

from ops.helpers import BF16, DEVICE, F32, assert_identical, compare, every_dtype, randn, results
from xpu_core_kernels import GEGLUMLP, SwiGLUMLP, UnsupportedError
from xpu_core_kernels._lib.public import FORMULAS
from xpu_core_kernels._ops.activations.glu.mlp import feed_forward

NAMES = ("gate_proj.weight", "up_proj.weight", "down_proj.weight")


def check(op, x, dtype=F32, trained=(True, True, True), **options):
    block = (GEGLUMLP if op == "geglu" else SwiGLUMLP)(16, 64)
    shapes = [block.get_parameter(name).shape for name in NAMES]
    weights = [randn(*shape, dtype=dtype, scale=0.25, grad=grad) for shape, grad in zip(shapes, trained, strict=True)]
    compare(
        lambda x, *weights: functional_call(block, dict(zip(NAMES, weights, strict=True)), x),
        lambda x, gate, up, down: linear(FORMULAS[op](linear(x, gate), linear(x, up)), down),
        [x, *weights],
        **options,
    )


def saved_widths(block):
    widths = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: widths.append(each.shape) or each, lambda each: each):
        block(randn(37, 16))
    return [shape[1] for shape in widths if shape[0] == 37]


@every_dtype
@pytest.mark.parametrize("op", ["swiglu", "geglu"])
def test_matches_the_formula(op, dtype):
    check(op, randn(3, 12, 16, dtype=dtype), dtype)


class _Block(nn.Module):
    def __init__(self, activation, packed, bias=False):
        super().__init__()
        self.gate, self.down = nn.Linear(16, 128 if packed else 64, bias), nn.Linear(64, 16, False)
        self.up, self.activation = None if packed else nn.Linear(16, 64, False), activation

    def forward(self, x, fused=True):
        if fused:
            return feed_forward(x, self.gate, self.up, self.down, self.activation)
        a, b = self.gate(x).chunk(2, -1) if self.up is None else (self.gate(x), self.up(x))
        activations = {"silu": silu, "gelu": gelu, "gelu_tanh": functools.partial(gelu, approximate="tanh")}
        return self.down(activations[self.activation](a) * b)


@pytest.mark.parametrize("bias", [False, True], ids=["recomputed", "called"])
@pytest.mark.parametrize(("activation", "packed"), [("silu", True), ("gelu", False), ("gelu_tanh", False)])
def test_any_layers_and_activation(activation, packed, bias):
    block = _Block(activation, packed, bias).to(DEVICE)
    weights = dict(block.named_parameters())

    def call(fused, x, *values):
        return functional_call(block, dict(zip(weights, values, strict=True)), (x, fused))

    compare(functools.partial(call, True), functools.partial(call, False), [randn(3, 12, 16), *weights.values()])
    assert sum(width for width in saved_widths(block) if width > 16) == (3 if bias else 2) * 64


@pytest.mark.parametrize("shape", [(16,), (0, 16), (2, 0, 16)])
def test_one_token_or_none(shape):
    check("swiglu", randn(*shape))


def test_any_mix_of_requires_grad_on_a_transposed_input():
    for wanted, *trained in itertools.product([False, True], repeat=4):
        check("swiglu", randn(12, 3, 16, grad=False).transpose(0, 1).requires_grad_(wanted), trained=trained)


def test_autocast():
    check("swiglu", randn(37, 16), context=lambda: torch.autocast(DEVICE, BF16))


def test_the_product_is_saved_only_for_a_layer_that_must_be_called():
    block, seen = SwiGLUMLP(16, 64, device=DEVICE), []
    assert saved_widths(block).count(64) == 2
    block.down_proj.register_forward_hook(lambda *call: seen.append(call))
    assert saved_widths(block).count(64) == 3
    assert len(seen) == 1


def test_checkpointing_does_not_repeat_the_last_product():
    block, x = SwiGLUMLP(16, 64, device=DEVICE), randn(37, 16)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        actual = results(lambda x: checkpoint(block, x, use_reentrant=False), [x])
    assert sum(event.name in ("aten::mm", "aten::addmm_") for event in profiler.events()) == 3 + 2 + 6
    assert_identical(actual, results(block, [x]))


def test_its_result_may_be_changed_in_place():
    block, x = SwiGLUMLP(16, 64, device=DEVICE), randn(37, 16)
    assert_identical(results(lambda x: block(x).mul_(2), [x]), results(lambda x: block(x) * 2, [x]))


def test_second_derivatives_are_refused():
    x = randn(37, 16)
    with pytest.raises(UnsupportedError, match="first derivatives only"):
        torch.autograd.grad(SwiGLUMLP(16, 64, device=DEVICE)(x).sum(), x, create_graph=True)
