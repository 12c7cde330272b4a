"""Padded and packed batches: the same results, from fewer tokens and with no tensor of the length's square."""

import copy

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ops.helpers import DEVICE
from ops.models import VOCABULARY, assert_same_model, build, gradients
from xpu_core_kernels import patch

pytestmark = pytest.mark.filterwarnings("error:patch")
SLIDING = {"sliding_window": 20, "attn_implementation": "eager"}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}


def pair(model_type, only=("attention", "linear_cross_entropy"), attn_implementation="sdpa", **settings):
    original = build(model_type, DEVICE, **settings)
    original.set_attn_implementation(attn_implementation)
    model = copy.deepcopy(original)
    return model, original, patch(model, only=only)


def batch(kind, length):
    ids = torch.randint(2, VOCABULARY, (3, length), generator=torch.Generator().manual_seed(0))
    columns = torch.arange(length)
    inputs = {"input_ids": ids, "use_cache": False}
    if kind == "documents":
        inputs["position_ids"] = torch.stack([columns % (length // parts + 1) for parts in (2, 3, 7)])
        counted = inputs["position_ids"] > 2
    else:
        ids[1, : length // 2] = ids[0, : length // 2]
        inputs["attention_mask"] = torch.stack([columns < length - 5, columns < length * 3 // 4, columns > 6]).long()
        counted = inputs["attention_mask"].bool() & (columns > length // 3)
    inputs["labels"] = ids.where(counted & (columns < length - 3), -100)
    return {name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in inputs.items()}


class Squares(TorchDispatchMode):
    """Counts the tensors that have two dimensions of this length."""

    def __init__(self, length):
        super().__init__()
        self.length, self.count = length, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        shapes = [each.shape for each in tree_leaves(result) if torch.is_tensor(each)]
        self.count += sum(sum(size >= self.length for size in shape) > 1 for shape in shapes)
        return result


@pytest.mark.parametrize("kind", ["padded", "documents"])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {}),
        ("gemma2", SLIDING | {"attn_logit_softcapping": 0.05}),
        pytest.param("gpt_oss", SLIDING | EXPERTS, marks=pytest.mark.slow),
        pytest.param("mistral", {"sliding_window": 20}, marks=pytest.mark.slow),
    ],
)
def test_every_result_stays_and_no_square_is_made(model_type, settings, kind, monkeypatch):
    monkeypatch.setattr("xpu_core_kernels._ops.attention.packed._CHUNK_SCORES", 1 << 14)
    (model, original, _), inputs = pair(model_type, only="attention", **settings), batch(kind, 300)
    model.gradient_checkpointing_enable()

    def run(model):
        return gradients(model, **inputs) | {"logits": model(**inputs).logits.detach()}

    with Squares(300) as ours:
        found = run(model)
    with Squares(300) as theirs:
        expected = run(original)
    assert_same_model(found, expected, original, run)
    assert ours.count == 0 < theirs.count


def test_code_that_reads_the_mask_gets_transformers_own():
    (model, original, _), inputs, seen = pair("llama"), batch("padded", 300), []
    for each in (model, original):
        each.model.layers[0].register_forward_pre_hook(
            lambda module, args, kwargs: seen.append(kwargs["attention_mask"].clone()), with_kwargs=True
        )
        each(**inputs)
    assert torch.equal(*seen)


@pytest.mark.parametrize(
    ("model_type", "settings", "kind", "kept"),
    [
        ("llama", {}, "padded", "93 of 144"),
        ("llama", {}, "documents", "132 of 144"),
        ("gemma2", SLIDING, "padded", "117 of 144"),
        pytest.param("qwen3_moe", {"num_experts": 2, "num_experts_per_tok": 2}, "padded", "of", marks=pytest.mark.slow),
        pytest.param("gpt_oss", SLIDING | EXPERTS, "padded", "117 of 144", marks=pytest.mark.slow),
    ],
)
def test_a_call_for_the_loss_alone_leaves_tokens_out(model_type, settings, kind, kept):
    (model, original, report), inputs = pair(model_type, **settings), batch(kind, 48)
    model.gradient_checkpointing_enable()
    found = gradients(model, **inputs, skip_logits=True)
    assert_same_model(found, gradients(original, **inputs), original, lambda model: gradients(model, **inputs))
    assert kept in report.packing["model"]


def test_an_exchanged_mask_function_is_followed(monkeypatch):
    (model, original, _), inputs = pair("llama"), batch("padded", 300)
    monkeypatch.setattr("transformers.masking_utils.causal_mask_function", lambda batch, head, q, k: k <= q + 1)
    torch.testing.assert_close(model(**inputs, skip_logits=True).loss, original(**inputs).loss)


def hooked(model, inputs):
    model.model.layers[1].mlp.register_forward_hook(lambda module, args, output: output - output.mean(1, True))


def label_after_padding(model, inputs):
    inputs["labels"][2, 7] = 5


class Mixing(torch.nn.Module):
    def forward(self, x):
        return x + x.mean(1, keepdim=True)


def mixing(model, inputs):
    model.model.layers[0].mlp = Mixing()


@pytest.mark.parametrize(
    ("change", "why"), [(hooked, "hook"), (label_after_padding, "follows padding"), (mixing, "a trial showed")]
)
def test_a_batch_runs_whole_where_leaving_tokens_out_would_show(change, why):
    (model, original, report), inputs = pair("llama"), batch("padded", 48)
    for each in (model, original):
        change(each, inputs)
    torch.testing.assert_close(model(**inputs, skip_logits=True).loss, original(**inputs).loss)
    assert why in report.packing["model"]


class WithPenalty(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels, **options):
        hidden = self.model(input_ids, attention_mask).last_hidden_state
        loss = torch.nn.functional.cross_entropy(self.lm_head(hidden).view(-1, VOCABULARY), labels.flatten())
        return {"loss": loss + hidden[..., 0].mean()}


def test_a_forward_of_the_users_gets_the_hidden_states_of_every_token():
    model, inputs = WithPenalty(build("llama", "cpu").config).to(DEVICE).train(), batch("padded", 48)
    expected, report = model(**inputs)["loss"], patch(model, only=("attention", "linear_cross_entropy"))
    torch.testing.assert_close(model(**inputs, skip_logits=True)["loss"], expected)
    assert "forward method" in report.packing["model"]


def test_with_dropout_each_copy_of_a_prompt_is_computed():
    (model, _, report), inputs = pair("llama"), batch("padded", 48)
    model.model.layers[0].mlp.act_fn = torch.nn.Dropout(0.1)
    model(**inputs, skip_logits=True)
    assert "117 of 144" in report.packing["model"]


@pytest.mark.parametrize("bf16", [False, True])
def test_transformers_trainer_reaches_the_same_weights(bf16, tmp_path):
    (model, original, report), inputs = pair("llama"), batch("padded", 48)
    rows = [{name: inputs[name][row].cpu() for name in ("input_ids", "attention_mask", "labels")} for row in range(3)]
    for each in (model, original):
        settings = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "save_strategy": "no", "report_to": []}
        trainer = transformers.Trainer(
            each,
            transformers.TrainingArguments(tmp_path, use_cpu=DEVICE == "cpu", bf16=bf16, **settings),
            train_dataset=rows,
        )
        if each is model:
            report = patch(trainer, only=("attention", "linear_cross_entropy"))
        trainer.train()
    if not bf16:  # there, only that Accelerate's wrappers are no obstacle
        torch.testing.assert_close(model.state_dict(), original.state_dict())
    assert "93 of 144" in report.packing["model.model"]
