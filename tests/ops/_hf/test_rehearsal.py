"""A patched model's kernels are built together, when its first one is needed."""

import threading

import pytest
import torch
import transformers

import xpu_core
from xpu_core_kernels import patch


def llama(dtype):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 200, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    model = transformers.LlamaForCausalLM(config).to(dtype)
    patch(model)
    return model


class Loads:
    """The kernels that are loaded, and how many had been started when the first was ready."""

    def __init__(self, monkeypatch):
        self.started, self.at_first, self.loaded, prebuild = 0, None, set(), xpu_core.Runtime.prebuild

        def counted(*args, **kwargs):
            self.started += 1
            prebuild(*args, **kwargs)

        monkeypatch.setattr(xpu_core.Runtime, "prebuild", counted)

    @xpu_core.hookimpl
    def xpu_launch(self, kernel):
        self.loaded.add((kernel.name, kernel.signature))

    @xpu_core.hookimpl
    def xpu_kernel_ready(self):
        self.at_first = self.started if self.at_first is None else self.at_first


@pytest.mark.parametrize(
    ("dtype", "autocast", "trains"),
    [
        (torch.float32, False, True),
        (torch.float32, False, False),
        pytest.param(torch.float32, True, True, marks=pytest.mark.slow),
        pytest.param(torch.bfloat16, False, True, marks=pytest.mark.slow),
    ],
)
def test_the_steps_own_kernels_and_no_others_are_started_before_its_first_launch(monkeypatch, dtype, autocast, trains):
    model, loads, tokens = llama(dtype), Loads(monkeypatch), torch.arange(80).view(2, 40)
    calls, random_state = [], torch.get_rng_state()
    model.model.norm.register_forward_hook(lambda *args: calls.append(threading.current_thread()))
    with xpu_core.activate(plugins=[loads], workers=2) as runtime:
        with torch.set_grad_enabled(trains), torch.autocast("cpu", enabled=autocast):
            output = model(tokens, labels=tokens if trains else None)
        if trains:
            output.loss.backward()
    launched = {(kernel.name, kernel.signature) for kernel in runtime.report().kernels}
    assert loads.loaded == launched
    assert loads.at_first >= len(launched)
    assert calls == [threading.current_thread()]
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.slow
def test_a_mixtures_kernels_are_among_them_and_its_weights_are_left_alone(monkeypatch):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 48, "vocab_size": 200, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen3MoeConfig(**sizes, **heads, num_experts=16, num_experts_per_tok=4)
    model, loads, tokens = transformers.Qwen3MoeForCausalLM(config), Loads(monkeypatch), torch.arange(80).view(2, 40)
    before = [each.detach().clone() for each in model.parameters()]
    patch(model)
    with xpu_core.activate(plugins=[loads], workers=2) as runtime:
        loss = model(tokens, labels=tokens).loss
        assert all(each.grad is None for each in model.parameters())
        loss.backward()
    launched = {(kernel.name, kernel.signature) for kernel in runtime.report().kernels}
    assert {name for name, _ in launched} >= {"moe_matmul", "moe_weight_gradient"}
    assert loads.loaded == launched
    assert loads.at_first >= len(launched)
    assert all(map(torch.equal, before, model.parameters()))


@pytest.mark.slow
def test_an_emulated_gpu_rehearses_too(monkeypatch):
    loads = Loads(monkeypatch)
    with xpu_core.activate(target="bmg", emulate_xpu=True, plugins=[loads], workers=2) as runtime:
        tokens = torch.arange(80, device="xpu").view(2, 40)
        llama(torch.float32).to("xpu")(tokens, labels=tokens).loss.backward()
    assert loads.at_first >= len(loads.loaded) == len(runtime.report().kernels)
