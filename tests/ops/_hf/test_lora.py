"""PEFT's adapters in a patched model, against PEFT alone."""

import contextlib
import copy

import peft
import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from ops.helpers import BF16, DEVICE, F16, F32, assert_accurate, assert_identical
from ops.models import batch, build, fused_ops_in, gradients, has_made_logits
from xpu_core_kernels import patch, unpatch

LAYERS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def config(**settings):
    return peft.LoraConfig(**{"r": 8, "lora_alpha": 4, "target_modules": LAYERS, "init_lora_weights": False} | settings)


def pair(model_type="llama", dtype=F32, before=False, **settings):
    """Ours and PEFT's. The modules run one by one: test_lora_layer.py has whole layers."""
    models = [build(model_type, DEVICE, dtype) for _ in range(2)]
    if before:
        patch(models[0], skip="lora_layer")
    for index, model in enumerate(models):
        torch.manual_seed(0)
        models[index] = peft.get_peft_model(model, config(**settings)).train()
    if not before:
        patch(models[0], skip="lora_layer")
    return models


def seeded_gradients(model):
    torch.manual_seed(1)
    return gradients(model, **batch(DEVICE))


def assert_alike(ours, theirs):
    torch.testing.assert_close(seeded_gradients(ours), seeded_gradients(theirs))


@pytest.mark.parametrize("before", [False, True])
def test_adapters_are_fused_whichever_comes_first(before):
    ours, theirs = pair(before=before)
    assert fused_ops_in(ours(**batch(DEVICE)).loss)["_LoraLinear"] == 14
    assert_alike(ours, theirs)
    assert_identical(peft.get_peft_model_state_dict(ours), peft.get_peft_model_state_dict(theirs))
    assert fused_ops_in(copy.deepcopy(ours)(**batch(DEVICE)).loss)["_LoraLinear"] == 14
    unpatch(ours)
    assert not fused_ops_in(ours(**batch(DEVICE)).loss)


@pytest.mark.parametrize("before", [False, True])
def test_transposed_layers_of_a_parent_that_is_not_patched(before):
    settings = {"target_modules": ["c_attn"], "fan_in_fan_out": True, "bias": "all"}
    ours, theirs = pair("gpt2", before=before, **settings)
    assert fused_ops_in(ours(**batch(DEVICE)).loss)["_LoraLinear"] == 2
    assert_alike(ours, theirs)


def test_dropout_with_checkpointing():
    ours, theirs = pair(lora_dropout=0.3)
    for model in (ours, theirs):
        model.gradient_checkpointing_enable()
    assert fused_ops_in(ours(**batch(DEVICE)).loss)["_DroppedLinear"] == 14
    assert_alike(ours, theirs)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("may_mutate", [False, True])
@pytest.mark.parametrize("kept", ["mm", "xpu_core_kernels|mm|dropout"])
def test_a_selective_checkpoint_may_keep_any_product(kept, may_mutate, dropout):
    def policy(context, operator, *args, **kwargs):
        is_kept = any(name in str(operator) for name in kept.split("|"))
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    ours, theirs = pair(lora_dropout=dropout)
    contexts = lambda: create_selective_checkpoint_contexts(policy, may_mutate)  # noqa: E731
    ours.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    assert_alike(ours, theirs)


@pytest.mark.parametrize("settings", [{}, {"lora_dropout": 0.3}, {"target_modules": ["q_proj", "lm_head"]}])
@pytest.mark.filterwarnings("ignore:patch.*too narrow")
def test_float32_adapters_on_a_float16_base_keep_their_small_gradients(settings):
    models = [*pair(dtype=F16, **settings)]
    for model in models:
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data = parameter.data.sign() * 2e-4  # as after Adam's first step
    results = []
    for model in (*models, copy.deepcopy(models[1]).float()):
        torch.manual_seed(1)
        found = gradients(model, **batch(DEVICE), num_items_in_batch=torch.tensor(8192))
        results.append(torch.cat([each.flatten() for name, each in found.items() if "lora_A" in name]))
    ours, theirs, wide = results
    assert (ours - wide).norm() <= 2 * (theirs - wide).norm() < wide.norm() / 2


def test_several_adapters_switched_off_and_merged():
    models = ours, theirs = pair()
    for model in models:
        torch.manual_seed(2)
        model.add_adapter("other", config(r=4, use_rslora=True, target_modules=["q_proj", "lm_head"]))
        model.base_model.set_adapter(["default", "other"])
    assert_alike(ours, theirs)
    for change in (lambda model: model.merge_adapter(), lambda model: model.disable_adapter(), lambda model: None):
        with contextlib.ExitStack() as stack:
            for context in filter(None, map(change, models)):
                stack.enter_context(context)
            torch.testing.assert_close(*(model(**batch(DEVICE)).loss for model in models))
    torch.testing.assert_close(*(model.merge_and_unload()(**batch(DEVICE)).loss for model in models))


@pytest.mark.parametrize("settings", [{"target_modules": ["lm_head"]}, {"modules_to_save": ["lm_head"]}])
@pytest.mark.parametrize("before", [False, True])
def test_a_trained_head_makes_no_logits(settings, before):
    ours, theirs = pair("gemma2", before=before, **settings)
    output = ours(**batch(DEVICE))
    assert not has_made_logits(output)
    torch.testing.assert_close(output.logits, theirs(**batch(DEVICE)).logits)
    assert_alike(ours, theirs)


def test_a_variant_goes_pefts_way_and_is_named():
    ours, theirs = pair(use_dora=True, target_modules=["q_proj"])
    assert set(patch(ours).skipped.values()) == {"its adapter 'default' is a DoraLinearVariant"}
    assert_alike(ours, theirs)
    with pytest.warns(UserWarning, match="a new adapter runs PEFT's own code.*Dora"):
        pair(before=True, use_dora=True)


def test_adapters_that_differ_within_a_batch():
    ours, theirs = (model.eval() for model in pair())
    inputs = {"input_ids": batch(DEVICE)["input_ids"], "adapter_names": ["default", "__base__"] * 2}
    with pytest.warns(UserWarning, match="given adapter names"):
        torch.testing.assert_close(ours(**inputs).logits, theirs(**inputs).logits)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_float32_adapters_on_a_narrow_base_save_no_copy_of_the_input(dtype):
    ours, theirs = pair(dtype=dtype)
    exact = seeded_gradients(copy.deepcopy(theirs).double())
    results = [seeded_gradients(model) for model in (ours, theirs)]
    names = [name for name in exact if "lora" in name]
    assert_accurate(*(torch.cat([each[name].flatten() for name in names]) for each in (*results, exact)))

    layer, saved = ours.base_model.model.model.layers[0].mlp.up_proj, []
    x = torch.randn(256, 64, device=DEVICE, dtype=dtype, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        layer(x)
    assert [each.data_ptr() for each in saved if each.numel() >= x.numel()] == [x.data_ptr()]


@pytest.mark.slow
def test_it_compiles_to_one_graph():
    torch.compiler.reset()
    ours, theirs = pair(target_modules=[*LAYERS, "lm_head"])
    ours.compile(fullgraph=True, backend="aot_eager")
    assert_alike(ours, theirs)
