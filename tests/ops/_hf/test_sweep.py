"""Every model type that Transformers lists. `sweep.examine` raises if a patched model differs from its original."""

import inspect

import pytest
import torch
import transformers

from ops import sweep, zoo
from ops.helpers import DEVICE
from ops.models import assert_same_model, batch, build, gradients
from xpu_core_kernels import patch

SLICE = {
    ("gemma3", "image-text"): {"geglu", "layer_norm", "rms_norm", "rope"},
    ("gpt_oss", "causal"): {"swiglu", "rms_norm", "rope"},
    ("granite", "causal"): {"swiglu", "rms_norm", "rope"},
    ("blip", "image-text"): {"layer_norm"},
    ("bert", "causal"): {"layer_norm"},
    ("nemotron", "causal"): {"layer_norm", "relu_squared", "rope"},
    ("qwen3_5_moe_text", "causal"): {"gated_rms_norm", "moe", "swiglu", "rms_norm", "rope"},
}


@pytest.mark.parametrize(("model_type", "task"), SLICE)
def test_a_slice(model_type, task):
    row = sweep.examine(model_type, task, new_tokens=3)  # too few for replay, which has its own tests
    assert row.ops == SLICE[model_type, task] | {"linear_cross_entropy"}
    assert row.compared == (("generation", "images") if model_type == "gemma3" else ("generation",))


def test_a_small_gradient_may_not_be_lost_beside_large_ones():
    def run(model):
        return gradients(model, **batch(DEVICE))

    model, name = build("llama", DEVICE), "model.layers.0.mlp.gate_proj.weight"
    model.model.layers[0].mlp.down_proj.weight.data *= 1e-7
    expected = run(model)
    assert 0 < expected[name].abs().max() < 1e-6 * expected["loss"]
    with pytest.raises(AssertionError, match=name):
        assert_same_model(expected | {name: 0 * expected[name]}, expected, model, run)


@pytest.fixture(scope="module")
def rows():
    return [sweep.examine(*each) for each in sweep.TYPES]


@pytest.mark.slow
def test_none_is_wrong_and_most_get_a_head_and_norms(rows):
    assert sum(row.has_head_and_norms for row in rows if row.task == "causal") >= 0.75 * len(zoo.CAUSAL)
    assert sweep.DOC.read_text().endswith(sweep.table(rows)), "run `python -m ops.sweep` in tests"


@pytest.mark.slow
def test_each_type_gets_what_liger_gives_it(rows):
    from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

    # Parts of a model, which have no head, are tried within the whole.
    wholes = {"pixtral": "mistral3", "mllama_text_model": "mllama"}
    by_type = {row.model_type: row for row in rows}
    for name, apply in MODEL_TYPE_TO_APPLY_LIGER_FN.items():
        row = by_type.get(name) or by_type[wholes.get(name, name.removesuffix("_text"))]
        defaults = {name for name, each in inspect.signature(apply).parameters.items() if each.default is True}
        assert row.has_head_and_norms, name
        assert defaults & {"rope", "relu_squared", "geglu"} <= row.ops, name
        assert "swiglu" not in defaults or row.ops & {"swiglu", "moe"}, name
        assert "Experts" not in inspect.getsource(apply) or "moe" in row.ops, name


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_pretrained_model_keeps_its_loss(name):
    text = "The river rose in the night, and by morning the water had reached the steps of the old mill."
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids.to(DEVICE)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    # Over a whole vocabulary, PyTorch's float32 cross entropy is itself off by more than the tolerance.
    expected = torch.nn.functional.cross_entropy(model(tokens).logits[0, :-1].double(), tokens[0, 1:]).float()
    assert expected < 5
    patch(model)
    output = model(tokens, labels=tokens, skip_logits=True)
    assert output.logits is None
    torch.testing.assert_close(output.loss, expected)
