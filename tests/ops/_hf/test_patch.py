import copy
import inspect
import pickle
import re
from collections import Counter
from unittest import mock

import pytest
import torch
import transformers

from ops.helpers import DEVICE, F32, assert_identical
from ops.models import DECODERS, batch, build, fused_ops_in, gradients, has_made_logits
from xpu_core_kernels import InputError, InputTypeError, UnsupportedError, patch, unpatch

every_model = pytest.mark.parametrize("model_type", [*DECODERS, "albert"])


def patched(model_type, dtype=F32, **settings):
    model = build(model_type, DEVICE, dtype, **settings)
    patch(model)
    return model


@every_model
def test_loss_and_gradients_match_the_original(model_type):
    original = gradients(build(model_type, DEVICE), **batch(DEVICE))
    torch.testing.assert_close(gradients(patched(model_type), **batch(DEVICE)), original)


@pytest.mark.parametrize("model_type", DECODERS)
def test_the_report_names_what_really_runs(model_type):
    model = build(model_type, DEVICE)
    report = patch(model)
    norms = 9 if model_type in ("qwen3", "gemma2") else 5
    gate = "geglu" if "gemma" in model_type else "swiglu"
    once = {"linear_cross_entropy": 1, "causal_mask": 1}
    assert Counter(report.replaced.values()) == {"rms_norm": norms, gate: 2, "rope": 2, **once}
    assert (report.also[""], report.also["model"]) == (("cross_entropy", "generate", "attention"), ("attention",))
    assert "\ncross_entropy: 1 replaced" in str(report)
    assert report.replaced["model.layers.1.mlp"] == gate
    assert not report.skipped
    assert f"rms_norm: {norms} replaced" in str(report)
    ran = fused_ops_in(model(**batch(DEVICE)).loss)
    assert ran == {"RmsNorm": norms, "_Recomputing": 2, "Rope": 2, "LinearCrossEntropy": 1}
    assert patch(model) == report


def test_the_report_for_albert():
    model = build("albert", DEVICE)
    assert Counter(patch(model).replaced.values()) == {"layer_norm": 4, "cross_entropy": 1}
    assert fused_ops_in(model(**batch(DEVICE)).loss) == {"LayerNorm": 6, "CrossEntropy": 1}


@pytest.mark.parametrize("model_type", ["llama", "albert"])
def test_other_models_of_the_class_are_left_alone(model_type):
    earlier = build(model_type, DEVICE)
    patched(model_type)
    for model in (earlier, build(model_type, DEVICE)):
        assert not fused_ops_in(model(**batch(DEVICE)).loss)


@every_model
def test_checkpoints_load_both_ways(model_type, tmp_path):
    model = build(model_type, "cpu")
    original_class, parameters = type(model), list(model.parameters())
    model.save_pretrained(tmp_path / "before")
    patch(model)
    model.save_pretrained(tmp_path / "after")
    assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))
    for name in ("config.json", "model.safetensors"):
        assert (tmp_path / "before" / name).read_bytes() == (tmp_path / "after" / name).read_bytes()
    loaded = original_class.from_pretrained(tmp_path / "after")
    assert_identical(loaded.state_dict(), model.state_dict())
    assert not any(model.load_state_dict(loaded.state_dict()))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_has_its_own_parameters(duplicate):
    model = patched("llama")
    twin = duplicate(model)
    loss = twin(**batch(DEVICE)).loss
    assert fused_ops_in(loss) == fused_ops_in(model(**batch(DEVICE)).loss)
    loss.backward()
    assert all(parameter.grad is None for parameter in model.parameters())


def test_generation_and_evaluation_keep_their_logits():
    ours, original = patched("llama").eval(), build("llama", DEVICE).eval()
    inputs = batch(DEVICE)
    assert inspect.signature(ours.forward) == inspect.signature(original.forward)
    torch.testing.assert_close(*((output.loss, output.logits) for output in (ours(**inputs), original(**inputs))))
    assert_identical(*(model.generate(inputs["input_ids"], max_new_tokens=4) for model in (ours, original)))


def test_the_arguments_that_trainers_pass():
    inputs = batch(DEVICE)
    inputs |= {"num_items_in_batch": torch.tensor(7), "shift_labels": inputs["labels"].flip(1)}
    ours, original = patched("llama"), build("llama", DEVICE)
    for model in (ours, original):
        model.gradient_checkpointing_enable()
    torch.testing.assert_close(gradients(ours, **inputs), gradients(original, **inputs))
    assert len(ours(**inputs, output_hidden_states=True).hidden_states) == 3
    as_tuple = ours(inputs["input_ids"], labels=inputs["labels"], return_dict=False)
    assert (type(as_tuple), len(as_tuple)) == (tuple, len(original(**inputs, return_dict=False)))
    torch.testing.assert_close(as_tuple[:2], original(**batch(DEVICE))[:2])


def test_fuse_head_false_keeps_the_logits_in_training():
    model = build("llama", DEVICE)
    assert patch(model, fuse_head=False).replaced[""] == "cross_entropy"
    output = model(**batch(DEVICE))
    assert output.logits.shape == (4, 16, 128)
    assert fused_ops_in(output.loss)["CrossEntropy"] == 1


def test_a_hook_on_the_head_still_acts():
    ours, original = patched("llama"), build("llama", DEVICE)
    for model in (ours, original):
        model.lm_head.register_forward_hook(lambda module, args, logits: 5 * logits)
    with pytest.warns(UserWarning, match="makes all its logits, because its head has a hook") as said:
        twice = [gradients(ours, **batch(DEVICE)) for _ in range(2)]
    torch.testing.assert_close(twice, [gradients(original, **batch(DEVICE))] * 2)
    assert len(said) == 1


def test_what_cannot_be_fused_is_reported_and_left():
    model = build("llama", DEVICE, hidden_act="mish")
    model.model.norm.forward = lambda x: x
    model.loss_function = lambda logits, **rest: logits.mean()
    expected = gradients(model, **batch(DEVICE))
    with pytest.warns(UserWarning, match="a loss function of its own"):
        report = patch(model)
    assert set(report.skipped) == {"", "model.norm", "model.layers.0.mlp", "model.layers.1.mlp"}
    assert "skipped model.layers.0.mlp and 1 more: it computes none" in str(report)
    torch.testing.assert_close(gradients(model, **batch(DEVICE)), expected)


@pytest.mark.parametrize("model_type", ["llama", "albert", "olmo"])
def test_in_float64_it_runs_its_own_code_and_says_so(model_type):
    expected = gradients(build(model_type, DEVICE).double(), **batch(DEVICE))
    with pytest.warns(UserWarning, match="patch: "):
        torch.testing.assert_close(
            gradients(patched(model_type).double(), **batch(DEVICE)), expected, rtol=1e-5, atol=1e-7
        )


def test_bad_arguments_are_refused_and_change_nothing():
    with pytest.raises(UnsupportedError, match="no module of Linear provably computes"):
        patch(torch.nn.Linear(2, 2))
    for function in (patch, unpatch):
        with pytest.raises(InputTypeError, match="is a str"):
            function("llama")
    model = patched("llama")
    with pytest.raises(InputError, match=r"skip has 'rmsnorm'; choose from .*rms_norm"):
        patch(model, skip=["rmsnorm"])
    with pytest.raises(InputTypeError, match="only is a int"):
        patch(model, only=1)
    assert not has_made_logits(model(**batch(DEVICE)))


@pytest.mark.parametrize(
    ("options", "ran"),
    [
        ({"only": "rope"}, {"Rope"}),
        ({"only": ["rms_norm", "linear_cross_entropy"]}, {"RmsNorm", "LinearCrossEntropy"}),
        ({"skip": ("swiglu", "linear_cross_entropy", "rope")}, {"RmsNorm", "CrossEntropy"}),
        ({"only": []}, set()),
    ],
)
def test_only_and_skip_take_the_place_of_an_earlier_patch(options, ran):
    model = patched("llama")
    assert not patch(model, **options).skipped
    for each in (model, copy.deepcopy(model)):
        assert set(fused_ops_in(each(**batch(DEVICE)).loss)) == ran
    torch.testing.assert_close(gradients(model, **batch(DEVICE)), gradients(build("llama", DEVICE), **batch(DEVICE)))


@pytest.mark.parametrize("model_type", ["llama", "albert", "mixtral"])
@pytest.mark.parametrize("options", [{}, {"only": "rms_norm"}, {"skip": "causal_mask"}, {"fuse_head": False}])
@pytest.mark.filterwarnings("ignore:patch. no module")
def test_the_modules_that_change_are_those_in_the_report(model_type, options):
    model = build(model_type, "meta")
    before = {name: (type(module), set(vars(module))) for name, module in model.named_modules()}
    report = patch(model, **options)
    changed = {name for name, module in model.named_modules() if (type(module), set(vars(module))) != before[name]}
    assert changed == set(report.replaced)
    used = {*report.replaced.values(), *(op for ops in report.also.values() for op in ops)}
    assert options.get("skip") not in used
    assert used <= {options["only"]} if "only" in options else used


@pytest.mark.parametrize("model_type", ["llama", "albert", "mixtral"])
def test_unpatch_gives_the_original_back(model_type):
    model, original = patched(model_type), build(model_type, DEVICE)
    unpatch(model)
    assert list(map(type, model.modules())) == list(map(type, original.modules()))
    assert_identical(model(**batch(DEVICE)).loss, original(**batch(DEVICE)).loss)
    assert b"xpu_core" not in pickle.dumps(model)


def test_a_large_model_needs_no_weights_and_no_random_numbers():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    state = torch.get_rng_state()
    assert Counter(patch(model).replaced.values()) == {
        "rms_norm": 161,
        "swiglu": 80,
        "rope": 80,
        "linear_cross_entropy": 1,
        "causal_mask": 1,
    }
    assert_identical(torch.get_rng_state(), state)


def test_remote_code_is_patched_as_the_librarys_own_is(tmp_path):
    original = build("llama", "cpu")
    original.config.auto_map = {"AutoModelForCausalLM": "remote.CamelForCausalLM"}
    original.save_pretrained(tmp_path)
    source = inspect.getsource(inspect.getmodule(original)).replace("from ...", "from transformers.")
    source = source.replace("from .configuration_llama import", "from transformers import")
    (tmp_path / "remote.py").write_text(re.sub(r"Llama(?!Config)", "Camel", source))
    with mock.patch("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules")):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=True).train()
    assert type(model).__name__ == "CamelForCausalLM"
    expected = gradients(original.to(DEVICE), **batch(DEVICE))
    assert patch(model.to(DEVICE), skip="attention") == patch(original, skip=("causal_mask", "attention"))
    torch.testing.assert_close(gradients(model, **batch(DEVICE)), expected)


def test_offloaded_weights_are_fetched_for_the_fused_ops(tmp_path):
    original = build("llama", "cpu")
    original.save_pretrained(tmp_path)
    places = {"model.embed_tokens": "cpu", "model.rotary_emb": "cpu"}
    places |= dict.fromkeys(("model.layers", "model.norm", "lm_head"), "disk")
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path).train()
    assert not patch(model).skipped
    output = model(**batch("cpu"))
    assert set(fused_ops_in(output.loss)) == {"RmsNorm", "Glu", "Rope", "LinearCrossEntropy"}
    torch.testing.assert_close(output.loss, original(**batch("cpu")).loss)
    assert model.lm_head.weight.is_meta
    unpatch(model)
    assert not fused_ops_in(model(**batch("cpu")).loss)


@pytest.mark.parametrize(
    "model_type", ["gemma2", *(pytest.param(each, marks=pytest.mark.slow) for each in ("llama", "granite", "phi3"))]
)
def test_a_patched_model_compiles_to_one_graph_with_the_fused_ops(model_type):
    torch.compiler.reset()
    model, graphs = patched(model_type, use_cache=False, attn_implementation="eager"), []

    def backend(graph, inputs):
        graphs.append(str(graph.graph))
        return graph

    loss = torch.compile(model, fullgraph=True, backend=backend)(**batch(DEVICE)).loss
    assert_identical(loss, model(**batch(DEVICE)).loss)
    (graph,) = graphs
    assert all(f"xpu_core_kernels.{op}." in graph for op in ("rms_norm", "rope", "glu", "linear_cross_entropy"))


@pytest.mark.parametrize("where", ["model.norm", pytest.param("model.layers.0.mlp.up_proj", marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("error:patch")
def test_it_may_be_compiled_in_pieces(where):
    torch.compiler.reset()
    model = patched("llama", num_hidden_layers=1)
    expected = gradients(model, **batch(DEVICE)), model(**batch(DEVICE)).logits
    model.get_submodule(where).register_forward_hook(lambda *call: torch._dynamo.graph_break())
    model.compile(backend="eager")
    output = model(**batch(DEVICE))
    assert not has_made_logits(output)
    torch.testing.assert_close((gradients(model, **batch(DEVICE)), output.logits), expected)


@pytest.mark.parametrize(
    ("model_type", "given", "masked"),
    [
        ("llama", None, 0),
        ("qwen3", None, 0),
        ("mistral", None, 2),
        ("llama", "attention_mask", 2),
        ("llama", "position_ids", 2),
        ("llama", "skip", 2),
    ],
)
def test_a_compiled_model_makes_a_mask_only_where_it_needs_one(model_type, given, masked):
    torch.compiler.reset()
    window = {"sliding_window": 4} if model_type == "mistral" else {}
    model, masks = patched(model_type, use_cache=False, attn_implementation="sdpa", **window), []
    tokens = batch(DEVICE)["input_ids"]
    positions = torch.arange(16, device=DEVICE).expand(4, 16)
    inputs = {"attention_mask": (positions > 2).long(), "position_ids": positions % 8}
    inputs = {"input_ids": tokens, "labels": tokens} | ({given: inputs[given]} if given in inputs else {})
    if given == "skip":
        patch(model, skip="causal_mask")

    def backend(graph, inputs):
        masks.extend(node.kwargs["attn_mask"] for node in graph.graph.nodes if "scaled_dot_product" in str(node.target))
        return graph

    torch.testing.assert_close(
        torch.compile(model, fullgraph=True, backend=backend)(**inputs).loss, model(**inputs).loss
    )
    assert (len(masks), sum(mask is not None for mask in masks)) == (2, masked)
