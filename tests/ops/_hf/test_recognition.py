"""Modules that Transformers does not have: those that compute a formula get its op, and near misses do not."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ops.helpers import BF16, DEVICE, F32, assert_accurate, assert_identical, randn, results
from ops.models import fused_ops_in
from xpu_core_kernels import patch

WIDTH, SEEN, SHARPEN = 64, [], False


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.shift = nn.Parameter(1 + torch.randn(WIDTH) / 4), nn.Parameter(torch.randn(WIDTH))
        self.one, self.two, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.act, self.tiny = nn.SiLU(), 0.01


def block(forward):
    """Beside a layer that is always patched."""
    return nn.ModuleList([type("Block", (Block,), {"forward": forward})(), nn.LayerNorm(WIDTH)]).to(DEVICE)


def inverse(x, eps, dim=-1):
    return torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + eps)


def turned(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def grouped(self, x):
    groups = x.view(*x.shape[:-1], -1, 16)
    return (groups * inverse(groups, self.tiny)).flatten(-2) * self.weight


def centred(self, x):
    x = x - x.mean(-1, keepdim=True)
    return x / (x.square().mean(-1, True) + self.tiny).sqrt() * self.weight + self.shift


def clamped(self, x):
    a, b = self.one(x).clamp(max=0.5), self.two(x).clamp(-0.5, 0.5)
    return (b + 1) * (a * torch.sigmoid(1.7 * a))


def by_mode(self, x):
    return x * inverse(x, 1.0 if self.training else self.tiny)


def by_dtype(self, x):
    return x * inverse(x, 1.0 if self.weight.dtype == torch.float32 else self.tiny)


FORMULAS = {
    "rms_norm": [
        lambda self, x: x / torch.sqrt(self.tiny + torch.mean(x * x, dim=-1, keepdim=True)) * self.weight,
        lambda self, x: ((1 + self.weight.float()) * (x.float() * inverse(x.float(), self.tiny))).type_as(x),
        lambda self, x: 2 * (x.float() * inverse(x.float(), self.tiny) * self.weight),
        lambda self, x: functional.rms_norm(x, (WIDTH,), self.weight.to(x.dtype)),
        by_mode,
        by_dtype,
    ],
    "layer_norm": [centred],
    "gated_rms_norm": [grouped, lambda self, x: self.weight * (x * inverse(x, self.tiny)) * self.act(x.flip(0))],
    "swiglu": [
        lambda self, x: self.out(self.act(self.one(x)) * self.two(x)),
        lambda self, x: self.out(self.two(x) * self.act(self.one(3 * x))) + x,
        lambda self, x: self.out(self.two(x) * self.act(self.one(x))),
        clamped,
    ],
    "geglu": [lambda self, x: functional.gelu(self.one(x)) * x],
    "relu_squared": [lambda self, x: self.one(x).relu() ** 2],
    "rope": [lambda self, x: x * self.weight.cos() + turned(x) * self.weight.sin()],
}


def remembering(self, x):
    self.last = x
    return x * inverse(x, self.tiny)


def logging(self, x):
    SEEN.append(x)
    return x * inverse(x, self.tiny)


def untracked(self, x):
    with torch.no_grad():
        scale = inverse(x, self.tiny)
    return x * scale


def in_place(self, x):
    x *= inverse(x.clone(), self.tiny)
    return x


NEAR_MISSES = {
    "computes none": [
        lambda self, x: x * inverse(x, self.tiny, dim=0),
        lambda self, x: x * inverse(x.detach(), self.tiny),
        lambda self, x: x * inverse(x.half().float(), self.tiny),
        lambda self, x: x * inverse(x + 1, self.tiny),
        lambda self, x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + self.tiny),
        lambda self, x: x * torch.rsqrt(torch.add(x.pow(2).mean(-1, keepdim=True), 1.0, alpha=2)),
        lambda self, x: self.one(x) * inverse(self.one(x), self.tiny),
        lambda self, x: self.out(functional.mish(self.one(x)) * self.two(x)),
        lambda self, x: x * self.weight - turned(x) * self.shift,
    ],
    "branches on its input": [lambda self, x: x * inverse(x, 1.0 if x.shape[0] > 1000 else self.tiny)],
    "uses isinstance": [lambda self, x: x * inverse(x, self.tiny if isinstance(x, torch.Tensor) else 1.0)],
    "uses is_grad_enabled": [lambda self, x: x * inverse(x, self.tiny if torch.is_grad_enabled() else 1.0)],
    "uses SHARPEN": [lambda self, x: x * inverse(x, self.tiny if SHARPEN else 1.0)],
    "makes a tensor of its own": [lambda self, x: x * inverse(x, self.tiny) * torch.rand(())],
    "stores a value": [remembering],
    "uses SEEN": [logging],
    "has a with block": [untracked],
    "in place": [in_place],
}


def each_of(table):
    return pytest.mark.parametrize(("key", "forward"), [(key, each) for key in table for each in table[key]])


class Float64(TorchFunctionMode):
    """A formula's `.float()` would make the float64 reference a float32 one."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return (torch.Tensor.double if function is torch.Tensor.float else function)(*args, **(kwargs or {}))


def outcomes(module, x):
    return results(
        lambda x, *parameters: module(x) + 0 * sum(each.sum() for each in parameters).to(x.dtype),
        [x, *module.parameters()],
    )


@each_of(FORMULAS)
@pytest.mark.parametrize(
    ("dtype", "weights"), [(F32, F32), *(pytest.param(BF16, each, marks=pytest.mark.slow) for each in (BF16, F32))]
)
def test_a_formula_gets_its_op_however_it_is_written(key, forward, dtype, weights):
    model = block(forward).to(dtype)
    model[0].weight.data = model[0].weight.data.to(weights)
    original, x = copy.deepcopy(model[0]), randn(2, 3, WIDTH, dtype=dtype)
    assert patch(model).replaced["0"] == key
    assert fused_ops_in(model[0](x))
    exact = copy.deepcopy(original).cpu().double()
    exact.tiny = 1.0 if forward is by_dtype and weights == F32 else exact.tiny
    with Float64():
        reference = outcomes(exact, x.detach().cpu().double().requires_grad_())
    for triple in zip(outcomes(model[0], x), outcomes(original, x), reference, strict=True):
        assert_accurate(*triple)


@each_of(NEAR_MISSES)
def test_a_near_miss_is_left_alone_with_the_reason(key, forward):
    model = block(forward)
    kind, state = type(model[0]), torch.get_rng_state()
    assert key in patch(model).skipped["0"]
    assert (type(model[0]), SEEN) == (kind, [])
    assert_identical(torch.get_rng_state(), state)


@pytest.mark.parametrize("factor", [0.5, 3, torch.tensor([[True], [False]]), torch.arange(WIDTH)])
@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x, factor: self.act(x) * factor,
        lambda self, x, factor: factor * functional.gelu(x.float()),
        lambda self, x, factor: functional.gelu(x, approximate="tanh") * (factor / x.shape[-1]),
    ],
)
def test_an_activation_may_be_scaled_by_a_mask_or_a_number(forward, factor):
    model, x = block(forward), randn(2, WIDTH)
    factor = factor.to(DEVICE) if isinstance(factor, torch.Tensor) else factor
    assert "0" in patch(model).replaced
    expected = results(lambda x: forward(model[0], x, factor), [x])
    torch.testing.assert_close(results(lambda x: model[0](x, factor), [x]), expected)


def test_both_modes_are_proven():
    model, x = block(by_mode).eval(), randn(2, WIDTH)
    patch(model)
    for training in (False, True):
        y = model[0].train(training)(x)
        assert fused_ops_in(y)
        torch.testing.assert_close(y, by_mode(model[0], x))


@pytest.mark.parametrize(
    "change",
    [
        lambda module: setattr(module, "tiny", 5.0),
        lambda module: setattr(module, "act", nn.Tanh()),
        lambda module: module.act.register_forward_hook(lambda module, args, y: 2 * y),
    ],
)
def test_a_module_that_changes_afterwards_stays_right_and_says_so(change):
    def forward(self, x):
        return self.act(self.one(x)) * (x * inverse(x, self.tiny))

    model, x = block(forward), randn(2, WIDTH)
    patch(model)
    change(model[0])
    with pytest.warns(UserWarning, match="a Block has changed since it was patched"):
        assert_identical(model[0](x), forward(model[0], x))
    patch(model)
    assert fused_ops_in(model[0](x))
    torch.testing.assert_close(model[0](x), forward(model[0], x))


class Optional(Block):
    def forward(self, x, gate=None):
        x = x if gate is None else x * functional.silu(gate)
        return x * inverse(x, self.tiny)


def test_optional_and_named_arguments_in_a_copy():
    original, x, gate = Optional().to(DEVICE), randn(2, WIDTH), randn(2, WIDTH)
    model = copy.deepcopy(original)
    patch(model)
    model = pickle.loads(pickle.dumps(model))
    for args, kwargs in (((x,), {}), ((x, None), {}), ((x, gate), {}), ((), {"gate": gate, "x": x})):
        assert fused_ops_in(model(*args, **kwargs))
        torch.testing.assert_close(model(*args, **kwargs), original(*args, **kwargs))
    with pytest.raises(TypeError, match="unexpected keyword"):
        model(x, gait=gate)


@pytest.mark.parametrize(
    ("shape", "table"),
    [((2, 3, 5), (2, 3, 1)), ((3, 5), (3, 1)), ((2, 3, 5), (2, 3, 5)), ((2, 2, 3, 5), (2, 1, 1, 5)), ((5,), (3, 5))],
)
def test_rope_takes_any_layout_that_broadcasts(shape, table):
    def forward(self, q, k, cos, sin):
        return q * cos + turned(q) * sin, k * cos + turned(k) * sin

    model, args = block(forward), [randn(*each, 32) for each in (shape, shape, table, table)]
    assert patch(model).replaced["0"] == "rope"
    torch.testing.assert_close(results(model[0], args), results(forward, [None, *args]))
