"""What a program exchanges after `patch` has the effect that it has on the unpatched model."""

import functools
import sys
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from transformers.models.llama import modeling_llama as llama

from ops.exchanges import EXCHANGES, scaled
from ops.helpers import DEVICE, randn
from ops.models import batch, build, fused_ops_in, gradients
from xpu_core_kernels import patch, unpatch

EPS, SCALES = 0.01, {"norm": 2.0}


@pytest.mark.parametrize("name", EXCHANGES)
@pytest.mark.filterwarnings("ignore:patch")
def test_it_acts_at_once_after_patching_again_and_on_a_new_model(name):
    new, exchange = EXCHANGES[name]
    ours, original, inputs = new(), new(), batch(DEVICE)
    before = gradients(original, **inputs)
    patch(ours)
    fused = fused_ops_in(ours(**inputs).loss)
    with exchange():
        expected = gradients(original, **inputs)
        with pytest.raises(AssertionError):
            torch.testing.assert_close(expected, before)
        torch.testing.assert_close(gradients(ours, **inputs), expected)
        patch(later := new())
        torch.testing.assert_close(gradients(later, **inputs), expected)
    torch.testing.assert_close([gradients(each, **inputs) for each in (ours, later)], [before] * 2)
    assert fused_ops_in(ours(**inputs).loss) == fused


def test_patching_again_fuses_what_is_still_proven():
    new, exchange = EXCHANGES["attention function"]
    patch(model := new())
    with exchange():
        with pytest.warns(UserWarning, match="LlamaAttention.forward, or something that it names, has been exchanged"):
            assert "Rope" not in fused_ops_in(model(**batch(DEVICE)).loss)
        patch(model)
        assert "Rope" in fused_ops_in(model(**batch(DEVICE)).loss)


@pytest.mark.filterwarnings("ignore:patch")
def test_what_is_set_on_the_type_of_a_patched_module_reaches_its_stock_class():
    ours, original, inputs = build("llama", DEVICE), build("llama", DEVICE), batch(DEVICE)
    stock = llama.LlamaMLP.forward
    with mock.patch.object(llama.LlamaMLP, "forward", scaled(stock)):
        expected = gradients(original, **inputs)
    patch(ours)
    cls = type(ours.model.layers[0].mlp)
    with mock.patch.object(cls, "forward", scaled(cls.forward)):
        torch.testing.assert_close([gradients(each, **inputs) for each in (ours, original)], [expected] * 2)
        unpatch(ours)
        torch.testing.assert_close(gradients(ours, **inputs), expected)
    assert llama.LlamaMLP.forward is stock
    patch(ours)
    assert "_Recomputing" in fused_ops_in(ours(**inputs).loss)


def inverse(x, power=2):
    return torch.rsqrt(x.pow(power).mean(-1, keepdim=True) + EPS)


class Norm(nn.Module):
    def forward(self, x):
        return x * inverse(x) * SCALES["norm"]


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(
    "exchange",
    [
        lambda: mock.patch.object(sys.modules[__name__], "EPS", 5.0),
        lambda: mock.patch.dict(SCALES, norm=3.0),
        lambda: mock.patch.object(sys.modules[__name__], "inverse", functools.partial(inverse, power=4)),
        lambda: mock.patch.object(Norm, "forward", scaled(Norm.forward)),
        lambda: mock.patch.object(torch, "rsqrt", functools.partial(torch.pow, exponent=-0.25)),
    ],
)
def test_a_constant_or_a_function_of_ones_own(exchange, is_compiled):
    torch.compiler.reset()
    model, x = nn.Sequential(Norm()), randn(2, 64)
    assert patch(model).replaced == {"0": "rms_norm"}
    call = torch.compile(model, fullgraph=True, backend="eager") if is_compiled else model
    before = call(x)
    with exchange():
        with pytest.warns(UserWarning, match="has been exchanged"):
            after = call(x)
        torch.testing.assert_close(after, Norm()(x))
    assert not torch.allclose(after, before)
    torch.testing.assert_close(call(x), before)


def test_a_function_whose_code_is_reloaded(monkeypatch):
    model, x = nn.Sequential(Norm()), randn(2, 64)
    patch(model)
    monkeypatch.setattr(inverse, "__code__", (lambda x, power: x.abs()).__code__)
    with pytest.warns(UserWarning, match="has been exchanged"):
        torch.testing.assert_close(model(x), 2 * x * x.abs())


def test_a_global_hook_sees_each_module_that_it_would_see_unpatched():
    def called(model):
        seen = []
        with nn.modules.module.register_module_forward_hook(lambda module, *rest: seen.append(type(module).__name__)):
            model(**batch(DEVICE))
        return seen

    patch(model := build("llama", DEVICE))
    with pytest.warns(UserWarning, match="patch: "):
        assert called(model) == called(build("llama", DEVICE))


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "halved"])
def test_the_experts_implementation_may_be_set_afterwards(implementation, monkeypatch):
    from transformers.integrations import moe

    monkeypatch.setitem(moe.ExpertsInterface._global_mapping, "halved", scaled(moe.batched_mm_experts_forward, 0.5))
    ours, original = build("mixtral", DEVICE), build("mixtral", DEVICE)
    patch(ours)
    for model in (ours, original):
        model.set_experts_implementation(implementation)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        torch.testing.assert_close(gradients(ours, **batch(DEVICE)), gradients(original, **batch(DEVICE)))
    assert any("the implementation halved" in str(each.message) for each in said) == (implementation == "halved")


def test_a_fallback_is_reported_under_compile_and_breaks_no_graph():
    torch.compiler.reset()
    ours, original = (build("llama", DEVICE, use_cache=False, num_hidden_layers=1) for _ in range(2))
    patch(ours)
    for model in (ours, original):
        model.lm_head.register_forward_hook(lambda module, args, logits: 5 * logits)
        model.model.norm.variance_epsilon = 1.0
    with pytest.warns(UserWarning, match="patch: ") as said:
        loss = torch.compile(ours, fullgraph=True, backend="eager")(**batch(DEVICE)).loss
    torch.testing.assert_close(loss, original(**batch(DEVICE)).loss)
    text = "\n".join(str(each.message) for each in said)
    assert "because its head has a hook" in text
    assert "a LlamaRMSNorm has changed" in text


@pytest.mark.parametrize("is_patched_first", [True, False])
@pytest.mark.filterwarnings("ignore:patch")
def test_a_mask_of_ones_own_is_not_dropped_under_compile(is_patched_first):
    torch.compiler.reset()
    model = build("llama", DEVICE, use_cache=False, num_hidden_layers=1, attn_implementation="sdpa")
    compiled, everything = (
        torch.compile(model, fullgraph=True, backend="eager"),
        torch.ones(1, 1, 16, 16).to(DEVICE) > 0,
    )
    if is_patched_first:
        patch(model, only="causal_mask")
        compiled(**batch(DEVICE))
    disguised = functools.wraps(llama.create_causal_mask)(lambda **given: everything)
    with mock.patch.object(llama, "create_causal_mask", disguised):
        if not is_patched_first:
            assert not patch(model, only="causal_mask").replaced
        torch.testing.assert_close(compiled(**batch(DEVICE)).logits, model(**batch(DEVICE)).logits)
