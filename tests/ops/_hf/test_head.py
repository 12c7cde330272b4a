"""The fused head under a model's own `forward`, whatever that does with the logits."""

import copy
import warnings

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

from ops.helpers import DEVICE
from ops.models import VOCABULARY, batch, build, fused_ops_in, gradients, has_made_logits
from xpu_core_kernels import InputError, UnsupportedError, patch


class OwnModel(transformers.LlamaForCausalLM):
    """As remote code is written: a class that Transformers does not know, with a loss of its own making."""

    def forward(self, input_ids, labels=None):
        logits = self.finish(self.lm_head(self.model(input_ids).last_hidden_state))
        shifted = logits[..., :-1, :].contiguous().view(-1, logits.size(-1))
        loss = nn.CrossEntropyLoss(label_smoothing=0.1)(shifted, labels[..., 1:].reshape(-1) % 100)
        return transformers.modeling_outputs.CausalLMOutput(loss=loss + self.extra(logits), logits=logits)


def own_model(finish, extra=lambda logits: 0):
    model = build("llama", DEVICE)
    model.lm_head.bias = nn.Parameter(torch.randn(VOCABULARY, device=DEVICE))
    model.__class__, model.finish, model.extra = OwnModel, finish, extra
    original = copy.deepcopy(model)
    assert patch(model, only=["linear_cross_entropy"]).replaced == {"": "linear_cross_entropy"}
    return model, gradients(original, **batch(DEVICE))


def masked(logits):
    alias = logits.view(-1, VOCABULARY)
    alias[:, 120:] = -1e4
    return logits


def halved(logits):
    alias = logits
    logits /= 2
    return alias


@pytest.mark.parametrize(
    "finish",
    [
        lambda logits: 3 * logits.float() / 2,
        lambda logits: functional.tanh(logits * 4) * 2,
        lambda logits: (logits + torch.linspace(0, 1, VOCABULARY, device=DEVICE)).to(logits.device),
        lambda logits: logits[:, :, :104][torch.tensor([True] * 4, device=DEVICE)],
    ],
)
def test_scales_caps_biases_and_slices_are_fused(finish):
    model, expected = own_model(finish)
    output = model(**batch(DEVICE))
    assert (has_made_logits(output), fused_ops_in(output.loss)) == (False, {"LinearCrossEntropy": 1})
    torch.testing.assert_close(output.logits, model(**batch(DEVICE), skip_logits=False).logits)
    torch.testing.assert_close(gradients(model, **batch(DEVICE)), expected)


@pytest.mark.parametrize(
    ("finish", "extra"),
    [
        (masked, lambda logits: 0),
        (halved, lambda logits: 0),
        (lambda logits: logits * -1, lambda logits: 0),
        (lambda logits: logits.tanh().tanh(), lambda logits: 0),
        (lambda logits: torch.cat([logits, logits], -1), lambda logits: 0),
        (lambda logits: logits, lambda logits: logits.logsumexp(-1).square().mean()),
    ],
)
def test_anything_else_makes_the_logits_and_warns_once(finish, extra):
    model, expected = own_model(finish, extra)
    with pytest.warns(UserWarning, match="OwnModel makes all its logits, because the model needs") as said:
        actual, logits = gradients(model, **batch(DEVICE)), model(**batch(DEVICE)).logits
    torch.testing.assert_close(actual, expected)
    assert type(logits) is torch.Tensor
    assert len(said) == 1


class Asking(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None):
        logits = self.lm_head(self.model(input_ids).last_hidden_state)
        logits = 8 * logits if isinstance(logits, torch.Tensor) else logits
        return transformers.modeling_outputs.CausalLMOutput(loss=self.loss_function(logits, labels, VOCABULARY))


def test_a_model_that_asks_whether_its_logits_are_a_tensor_gets_one():
    model = build("llama", DEVICE)
    model.__class__ = Asking
    expected = gradients(model, **batch(DEVICE))
    with pytest.warns(UserWarning, match="Asking makes all its logits, because .* whether the logits are a tensor"):
        assert patch(model, only=["linear_cross_entropy", "cross_entropy"]).replaced == {"": "cross_entropy"}
    torch.testing.assert_close(gradients(model, **batch(DEVICE)), expected)


def sharpened(value):
    return 8 * value if isinstance(value, torch.Tensor) else value


class AskingElsewhere(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None):
        logits = self.finish(self.lm_head(self.model(input_ids).last_hidden_state))
        return transformers.modeling_outputs.CausalLMOutput(loss=self.loss_function(logits, labels, VOCABULARY))

    def finish(self, logits):
        return sharpened(logits)


def test_so_does_one_that_asks_through_its_functions():
    torch.compiler.reset()
    model = build("llama", DEVICE, num_hidden_layers=1, use_cache=False)
    model.__class__ = AskingElsewhere
    expected = gradients(model, **batch(DEVICE))
    patch(model, only="linear_cross_entropy")
    assert "LinearCrossEntropy" in fused_ops_in(model(**batch(DEVICE)).loss)
    torch.testing.assert_close(gradients(model, **batch(DEVICE)), expected)
    model.compile(fullgraph=True, backend="eager")
    with pytest.warns(UserWarning, match="whether the logits are a tensor"):
        torch.testing.assert_close(gradients(model, **batch(DEVICE)), expected)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x + x)
    backward = staticmethod(lambda ctx, dy: 2 * dy)


@pytest.mark.parametrize("finish", [Doubled.apply, lambda logits: logits.max() * 0 + Doubled.apply(logits)])
def test_an_autograd_function_that_would_lose_the_gradient_is_refused(finish):
    model, _ = own_model(finish)
    with pytest.raises(UnsupportedError, match="fuse_head=False"):
        model(**batch(DEVICE))


class Subclass(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None):
        self.calls = getattr(self, "calls", 0) + 1
        return super().forward(input_ids, labels=labels)


def test_a_subclass_may_call_super_and_set_attributes():
    model = Subclass(build("llama", "meta").config).to(DEVICE)
    patch(model)
    assert (has_made_logits(model(**batch(DEVICE))), model.calls) == (False, 1)


def test_skip_logits_decides_in_either_mode():
    model, inputs = build("llama", DEVICE), batch(DEVICE)
    expected = model(**inputs).loss
    patch(model)
    assert has_made_logits(model(**inputs, skip_logits=False))
    output = model.eval()(**inputs, skip_logits=True)
    assert output.logits is output[1] is type(output)(dict(output.items()))[:2][1] is None
    torch.testing.assert_close(output.loss, expected)
    with pytest.raises(InputError, match="pass labels"):
        model(inputs["input_ids"], skip_logits=True)


def test_trainer_makes_logits_only_for_an_evaluation_that_uses_them(tmp_path):
    model, made = build("llama", DEVICE), []
    rows = [{name: tensor[0] for name, tensor in batch("cpu", step).items()} for step in range(2)]
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=DEVICE == "cpu", report_to=[])
    trainer = transformers.Trainer(model, arguments, eval_dataset=rows)
    expected = trainer.evaluate()["eval_loss"]
    patch(model)
    model.register_forward_hook(lambda module, args, output: made.append(has_made_logits(output)))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-6)
    assert trainer.predict(rows).predictions.shape == (2, 16, VOCABULARY)
    assert made == [False, True]


def test_low_memory_keeps_no_logits_for_the_backward_pass():
    def saved_bytes(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
            model(**batch(DEVICE))
        return sum(sizes)

    usual, lean = build("llama", DEVICE), build("llama", DEVICE)
    patch(usual)
    patch(lean, low_memory=True)
    assert saved_bytes(copy.deepcopy(lean)) == saved_bytes(lean) < saved_bytes(usual)


def test_autocast_and_a_resized_head():
    ours, original = build("granite", DEVICE, logits_scaling=4.0), build("granite", DEVICE, logits_scaling=4.0)
    patch(ours, only="linear_cross_entropy")
    for model in (ours, original):
        torch.manual_seed(0)
        model.resize_token_embeddings(VOCABULARY + 8, mean_resizing=False)
    with torch.autocast(DEVICE, torch.bfloat16), warnings.catch_warnings():
        warnings.simplefilter("error")
        output, expected = ours(**batch(DEVICE)), original(**batch(DEVICE))
    assert not has_made_logits(output)
    torch.testing.assert_close(output[:2], expected[:2])
