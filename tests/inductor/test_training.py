"""Compiled training as its tools start it."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

import xpu_core
from inductor.helpers import ours
from ops.models import batch, build
from support.programs import python, write_program


def test_trainer_compiles_through_an_active_runtime(tmp_path, launches):
    def trained(**options):
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=2, optim="sgd", learning_rate=0.1, use_cpu=True, save_strategy="no", **options
        )
        transformers.Trainer(model := Regression(), arguments, train_dataset=rows).train()
        return list(model.parameters())

    rows = [{"x": torch.randn(16), "labels": torch.randn(16)} for _ in range(16)]
    assert_close(trained(torch_compile=True), trained())
    assert {kernel.origin for kernel in xpu_core.active().report().kernels} == {"inductor"}


class Regression(torch.nn.LayerNorm):
    def __init__(self):
        super().__init__(16)

    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}


@pytest.mark.slow
def test_a_bf16_classifier_with_an_index_in_its_backward_pass_trains(launches):
    config = build("llama", "cpu", pad_token_id=0).config
    model, tokens = transformers.LlamaForSequenceClassification(config).bfloat16(), batch("cpu")["input_ids"]

    def gradient(run, model):
        loss = run(input_ids=tokens, labels=torch.tensor([0, 1, 1, 0])).loss
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss, [*model.parameters()])])

    exact = gradient(precise := copy.deepcopy(model).double(), precise)
    assert (gradient(ours(model), model) - exact).norm() <= 2 * (gradient(model, model) - exact).norm()


@pytest.mark.slow
def test_adamw_steps_over_many_tensors_in_one_kernel():
    def stepped(wrap):
        torch.manual_seed(0)
        parameters = [torch.randn(32 + index, 16, requires_grad=True) for index in range(20)]
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        wrap(torch.optim.AdamW(parameters, lr=0.01, foreach=True).step)()
        return parameters

    with xpu_core.activate(target="pvc") as runtime:
        assert_close(stepped(ours), stepped(lambda step: step))
    assert {kernel.spill_bytes for kernel in runtime.report().kernels} == {0}


def test_the_first_call_may_come_from_four_threads_at_once(tmp_path):
    program = """
        import threading, torch
        from concurrent.futures import ThreadPoolExecutor

        together, x = threading.Barrier(4), torch.randn(100)

        def work(function):
            together.wait()
            torch.testing.assert_close(torch.compile(function, backend="xpu_core")(x), function(x))

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(work, [lambda x: x + 1, lambda x: x * 2, lambda x: x.sin(), lambda x: x.sum()]))
    """
    python(write_program(tmp_path / "threads.py", program))
