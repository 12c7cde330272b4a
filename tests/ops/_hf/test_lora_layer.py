"""Decoder layers with adapters as one op, against PEFT and Transformers alone."""

import collections
import copy
import functools
import gc
import io
import weakref

import peft
import pytest
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers.models.llama import modeling_llama

import xpu_core
from ops.helpers import BF16, DEVICE, F16, assert_accurate, assert_identical
from ops.models import batch, build, fused_ops_in, gradients
from ops.quantized_models import dense_twin, load_4bit, lora
from xpu_core_kernels import patch, unpatch
from xpu_core_kernels._hf import layers
from xpu_core_kernels._ops.linears import lora_layer
from xpu_core_kernels._ops.linears.lora_4bit import block

ONE_OP = "runs as one op"
slow = pytest.mark.slow
on_the_cpu_device = pytest.mark.skipif(
    DEVICE != "cpu", reason="it needs the CPU device's checks, or its count of bytes"
)


def adapted(model_type="llama", dtype=torch.float32, config=(), **settings):
    model = build(model_type, DEVICE, dtype, **dict(config))
    torch.manual_seed(0)
    return peft.get_peft_model(model, lora(task_type="CAUSAL_LM", **settings)).train()


def twins(*args, memory=None, **settings):
    ours, theirs = adapted(*args, **settings), adapted(*args, **settings)
    return ours, theirs, patch(ours, memory=memory)


def seeded_gradients(model, **inputs):
    torch.manual_seed(1)
    return gradients(model, **batch(DEVICE) | inputs)


def assert_alike(ours, theirs, **inputs):
    torch.testing.assert_close(seeded_gradients(ours, **inputs), seeded_gradients(theirs, **inputs))


def layer_of(model):
    return model.base_model.model.model.layers[1]


def ways_in(report):
    return list(report.layers.values())


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {}),
        ("llama", {"target_modules": ["q_proj", "v_proj"]}),
        ("llama", {"target_modules": ["down_proj"], "lora_alpha": 8}),
        ("qwen2", {"rank_pattern": {"k_proj": 3}, "alpha_pattern": {"up_proj": 1}}),
        ("qwen3", {}),
        pytest.param("mistral", {"config": {"sliding_window": 5}}, marks=slow),
        pytest.param("gemma", {}, marks=slow),
        pytest.param("gemma3_text", {"config": {"sliding_window": 5}}, marks=slow),
    ],
)
def test_the_gradients_are_the_same(model_type, settings):
    ours, theirs, report = twins(model_type, **settings)
    assert_alike(ours, theirs)
    assert ways_in(report) == [ONE_OP] * 2
    assert fused_ops_in(ours(**batch(DEVICE)).loss)["_AfterAttention"] == 2
    unpatch(ours)
    assert not fused_ops_in(ours(**batch(DEVICE)).loss)


@pytest.mark.parametrize("model_type", ["granite", "olmo2", "smollm3", "helium", "phi3", "gemma2"])
def test_a_layer_with_another_formula_is_left_alone(model_type):
    with torch.device("meta"):
        model = peft.get_peft_model(build(model_type, "meta", pad_token_id=0), lora())
    report = patch(model)
    assert "lora_layer" not in report.replaced.values()
    assert [way.startswith("runs module by module, because it") for way in ways_in(report)] == [True] * 2


def test_switching_between_two_adapters_reads_the_modules_only_once_for_each(monkeypatch):
    """As TRL's DPO does for its reference."""
    models, readings, stock = twins()[:2], [], layers._groups_of
    monkeypatch.setattr(layers, "_groups_of", lambda *args: readings.append(1) or stock(*args))
    for model in models:
        torch.manual_seed(2)
        model.add_adapter("other", lora())
    for name in ("default", "other") * 2:
        for model in models:
            model.base_model.set_adapter([name])
        assert_alike(*models)
    assert len(readings) == 2 * 2


def test_adapters_may_come_after_patch_and_the_op_may_be_skipped():
    report = patch(base := build("llama", DEVICE))
    ours = peft.get_peft_model(base, lora())
    assert fused_ops_in(ours(**batch(DEVICE)).loss)["_AfterAttention"] == 2
    assert f"model.layers.0 and 1 more: {ONE_OP}" in str(report)
    for skipped in ("lora_layer", "lora", "rope", "rms_norm", "swiglu"):
        patch(ours, skip=skipped)
        assert not fused_ops_in(ours(**batch(DEVICE)).loss)["_AfterAttention"]


def doubled(module, args, output):
    return 2 * output


def with_second_adapter(model):
    torch.manual_seed(2)
    model.add_adapter("other", lora(r=3, target_modules=["k_proj", "up_proj"]))
    model.base_model.set_adapter(["default", "other"])


def with_new_weight(module):
    module.weight = torch.nn.Parameter(module.weight * 2, module.weight.requires_grad)


def with_wrapper(module):
    stock = module.forward
    module.forward = lambda x: 2 * stock(x)


#: Each with whether the layer still runs as one op.
CHANGES = {
    "scaling": (lambda model, layer: layer.mlp.up_proj.scaling.update(default=3.0), True),
    "second adapter": (lambda model, layer: with_second_adapter(model), True),
    "merged": (lambda model, layer: layer.self_attn.v_proj.merge(), True),
    "disabled": (lambda model, layer: layer.mlp.gate_proj.enable_adapters(False), True),
    "new base": (lambda model, layer: with_new_weight(layer.mlp.up_proj.base_layer), True),
    "new adapter weight": (lambda model, layer: with_new_weight(layer.mlp.up_proj.lora_B.default), True),
    "new data": (lambda model, layer: setattr(w := layer.mlp.up_proj.base_layer.weight, "data", w.data * 2), True),
    "in place": (lambda model, layer: layer.self_attn.q_proj.lora_A.default.weight.data.mul_(2), True),
    "frozen adapter": (lambda model, layer: layer.self_attn.q_proj.lora_A.requires_grad_(False), True),
    "attention's scale": (lambda model, layer: setattr(layer.self_attn, "scaling", 1.0), True),
    "layer's hook": (lambda model, layer: layer.register_forward_hook(doubled), True),
    "trained base": (lambda model, layer: layer.mlp.up_proj.base_layer.requires_grad_(), False),
    "trained norm": (lambda model, layer: layer.input_layernorm.requires_grad_(), False),
    "epsilon": (lambda model, layer: setattr(layer.input_layernorm, "variance_epsilon", 0.1), False),
    "activation": (lambda model, layer: setattr(layer.mlp, "act_fn", torch.nn.Tanh()), False),
    "eager": (lambda model, layer: model.set_attn_implementation("eager"), False),
    "wrapper": (lambda model, layer: with_wrapper(layer.self_attn.o_proj), False),
    "attention's hook": (
        lambda model, layer: layer.self_attn.register_forward_hook(lambda module, args, y: (2 * y[0], None)),
        False,
    ),
}
for part in (
    "mlp",
    "mlp.act_fn",
    "input_layernorm",
    "mlp.up_proj",
    "mlp.up_proj.base_layer",
    "mlp.up_proj.lora_A.default",
):
    CHANGES[part] = (lambda model, layer, part=part: layer.get_submodule(part).register_forward_hook(doubled), False)


@pytest.mark.filterwarnings("ignore:patch")
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_steps_has_its_effect(name):
    (ours, theirs, report), (change, is_one_op) = twins(), CHANGES[name]
    seeded_gradients(ours)
    for model in (ours, theirs):
        change(model, layer_of(model))
    assert_alike(ours, theirs)
    assert (ways_in(report)[1] == ONE_OP) == is_one_op


@pytest.mark.filterwarnings("ignore:patch")
@pytest.mark.parametrize(
    ("holder", "name"),
    [
        (modeling_llama, "rotate_half"),
        (modeling_llama.LlamaDecoderLayer, "forward"),
        (modeling_llama.LlamaRMSNorm, "forward"),
        (peft.tuners.lora.Linear, "forward"),
        (torch.nn.functional, "linear"),
    ],
)
def test_exchanged_code_runs(holder, name, monkeypatch):
    ours, theirs, _ = twins()
    before, stock = seeded_gradients(ours)["loss"], getattr(holder, name)
    monkeypatch.setattr(holder, name, lambda *args, **kwargs: 3 * stock(*args, **kwargs) + 0.01)
    assert_alike(ours, theirs)
    assert seeded_gradients(ours)["loss"] != before


@pytest.mark.filterwarnings("ignore:patch")
def test_a_wrapper_around_a_patched_method_runs(monkeypatch):
    ours, _, _ = twins()
    cls, calls = type(layer_of(ours).input_layernorm), []
    patched = cls.forward
    monkeypatch.setattr(cls, "forward", functools.wraps(patched)(lambda *args: calls.append(1) or patched(*args)))
    seeded_gradients(ours)
    assert len(calls) == 5


def test_a_model_made_in_inference_mode():
    with torch.inference_mode():
        ours, theirs, report = twins()
        torch.testing.assert_close(*(model.eval()(batch(DEVICE)["input_ids"]).logits for model in (ours, theirs)))
    assert ways_in(report) == [ONE_OP] * 2


def test_dropout_is_left_to_the_modules_but_only_in_training():
    ours, _, report = twins(lora_dropout=0.1)
    ours(**batch(DEVICE))
    assert ways_in(report) == ["runs module by module, because its adapters have dropout"] * 2
    ours.eval()(**batch(DEVICE))
    assert ways_in(report) == [ONE_OP] * 2


@pytest.mark.parametrize("how", ["reentrant", "checkpointed", 1, "auto"])
def test_two_forward_passes_and_accumulation(how):
    ours, theirs, report = twins("qwen3", config={"use_cache": False}, memory=how if how in (1, "auto") else None)
    if how not in (1, "auto"):
        ours.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
    for model in (ours, theirs):
        for size in (4, 3):
            first = model(**batch(DEVICE, size=size)).loss
            with torch.no_grad(), model.disable_adapter():
                reference = model(**batch(DEVICE)).loss
            (first * reference + model(**batch(DEVICE, 1)).loss).backward()
    torch.testing.assert_close(*([each.grad for each in model.parameters()] for model in (ours, theirs)))
    assert ways_in(report) == [ONE_OP] * 2


def test_padding_and_a_cache():
    ours, theirs, report = twins()
    mask = (torch.arange(16) < torch.tensor([[16], [9], [12], [5]])).to(DEVICE)
    inputs = {"attention_mask": mask, "labels": batch(DEVICE)["labels"].where(mask, -100), "use_cache": False}
    torch.testing.assert_close(seeded_gradients(ours, skip_logits=True, **inputs), seeded_gradients(theirs, **inputs))
    assert "ran 42 of 64 tokens" in report.packing.values()
    results, tokens = [], batch(DEVICE)["input_ids"]
    for model in (ours, theirs):
        cache = transformers.DynamicCache()
        results.append([model(tokens, past_key_values=cache).logits for _ in range(2)])
    torch.testing.assert_close(*results)
    assert ways_in(report) == [ONE_OP] * 2


@pytest.mark.parametrize(
    ("dtype", "is_prepared", "model_type"),
    [
        (BF16, False, "llama"),
        pytest.param(BF16, True, "qwen3", marks=slow),
        pytest.param(F16, True, "qwen2", marks=slow),
        pytest.param(BF16, True, "gemma3_text", marks=slow),
    ],
    ids=str,
)
def test_a_4bit_base_is_as_accurate_as_in_the_libraries(tmp_path, dtype, is_prepared, model_type):
    prepare = peft.prepare_model_for_kbit_training if is_prepared else lambda model: model
    ours, theirs = (load_4bit(tmp_path, model_type, dtype, prepare=prepare) for _ in range(2))
    report, exact = patch(ours), seeded_gradients(dense_twin(theirs), use_cache=False)
    for model in (ours, theirs):
        model.forward = torch.autocast(DEVICE, dtype, enabled=is_prepared)(model.forward)
    results = [seeded_gradients(model, use_cache=False) for model in (ours, theirs)]
    assert ways_in(report) == [ONE_OP]
    for name in filter(lambda name: "lora_" in name, exact):
        assert_accurate(results[0][name], results[1][name], exact[name], name)


@slow
def test_a_4bit_base_with_two_adapters_on_some_layers(tmp_path):
    ours, theirs = (load_4bit(tmp_path, dtype=BF16, target_modules=["q_proj", "k_proj"]) for _ in range(2))
    for model in (ours, theirs):
        with_second_adapter(model)
    report, exact = patch(ours), seeded_gradients(dense_twin(theirs))
    results = [seeded_gradients(model) for model in (ours, theirs)]
    assert ways_in(report) == [ONE_OP]
    for name in filter(lambda name: "lora_" in name, exact):
        assert_accurate(results[0][name], results[1][name], exact[name], name)


def test_a_dense_base_is_as_accurate_as_in_the_libraries():
    ours, theirs, report = twins(dtype=BF16)
    exact = seeded_gradients(copy.deepcopy(theirs).double())
    for model in (ours, theirs):
        model.forward = torch.autocast(DEVICE, BF16)(model.forward)
    results = [seeded_gradients(model) for model in (ours, theirs)]
    assert ways_in(report) == [ONE_OP] * 2
    for name in filter(lambda name: "lora_" in name, exact):
        assert_accurate(results[0][name], results[1][name], exact[name], name)


def test_new_adapters_change_nothing():
    model, _, _ = twins(dtype=BF16, init_lora_weights=True)
    tokens = batch(DEVICE)["input_ids"]
    with torch.no_grad(), model.disable_adapter():
        without = model(tokens).logits
    assert_identical(model(tokens).logits.detach(), without)


@pytest.mark.parametrize("memory", [None, 1])
def test_long_batches_go_through_the_block_in_chunks(monkeypatch, memory):
    monkeypatch.setattr(block, "CHUNK_TOKENS", 128)
    ours, theirs, _ = twins(memory=memory, config={"use_cache": False})
    assert_alike(ours, theirs, **batch(DEVICE, size=19))


@on_the_cpu_device
def test_a_budget_drops_the_cheapest_tensors_first(monkeypatch):
    """Norms are computed again before products are, and products before whole layers."""
    counts = collections.Counter()
    for holder, name in ((lora_layer, "_normalise"), (block.Block, "_projections"), (lora_layer, "_before")):
        stock = getattr(holder, name)
        monkeypatch.setattr(holder, name, lambda *args, name=name, stock=stock: counts.update([name]) or stock(*args))
    ours, theirs, _ = twins(config={"use_cache": False, "num_hidden_layers": 3})
    expected = seeded_gradients(theirs)
    weights = sum(each.nbytes * (1 + each.requires_grad) for each in ours.parameters())

    def counted(memory):
        patch(ours, memory=memory)
        counts.clear()
        torch.testing.assert_close(seeded_gradients(ours), expected)
        return counts["_normalise"] > 6, counts["_projections"] > 3, counts["_before"] > 3

    stages = [counted(weights + extra) for extra in range(1_100_000, 400_000, -70_000)]
    assert list(dict.fromkeys(stages)) == [(0, 0, 0), (1, 0, 0), (1, 1, 0), (1, 1, 1)]


def test_a_frozen_weight_that_changes_before_the_backward_pass_is_noticed():
    ours, _, _ = twins()
    loss = ours(**batch(DEVICE)).loss
    with torch.no_grad():
        layer_of(ours).mlp.up_proj.base_layer.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_copy_and_a_saved_model_have_their_own_weights():
    ours, theirs, _ = twins()
    seeded_gradients(ours)
    torch.save(ours, file := io.BytesIO())
    assert b"xpu_core_kernels._" not in file.getvalue()
    others = copy.deepcopy(ours), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    layer_of(ours).mlp.up_proj.base_layer.weight.data.zero_()
    for other in others:
        assert fused_ops_in(other(**batch(DEVICE)).loss)["_AfterAttention"] == 2
        assert_alike(other, theirs)


@pytest.mark.filterwarnings("ignore:Merge")
def test_weights_that_are_replaced_or_moved_are_freed_at_once(tmp_path):
    quantized, dense = load_4bit(tmp_path), adapted()
    for model in (quantized, dense):
        patch(model)
    for model, release in ((quantized, quantized.merge_and_unload), (dense, lambda: dense.to("meta"))):
        seeded_gradients(model)
        weight = weakref.ref(model.base_model.model.model.layers[0].mlp.up_proj.base_layer.weight)
        release()
        gc.collect()
        assert weight() is None


@slow
def test_compiled():
    ours, theirs, _ = twins()
    ours.forward = torch.compile(ours.forward, backend="aot_eager", fullgraph=True)
    assert_alike(ours, theirs, use_cache=False)


@slow
@pytest.mark.parametrize("is_sharded_first", [False, True])
def test_sharded_layers_run_their_modules(tmp_path, is_sharded_first):
    ours, expected = adapted(), seeded_gradients(adapted())
    report = None if is_sharded_first else patch(ours)
    torch.distributed.init_process_group("gloo" if DEVICE == "cpu" else None, f"file://{tmp_path}/s", None, 1, 0)
    try:
        for module in (*ours.base_model.model.model.layers, ours):
            fully_shard(module, mesh=init_device_mesh(DEVICE, (1,)))
        report, results = report or patch(ours), seeded_gradients(ours)
        for name in filter(lambda name: "lora_" in name, expected):
            torch.testing.assert_close(results[name].full_tensor(), expected[name])
    finally:
        torch.distributed.destroy_process_group()
    assert ONE_OP not in ways_in(report)


@slow
def test_under_ddp(tmp_path):
    ours, theirs, report = twins()
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        parallel = torch.nn.parallel.DistributedDataParallel(ours)
        for _ in range(2):
            torch.testing.assert_close(*(list(seeded_gradients(each).values()) for each in (parallel, theirs)))
    finally:
        torch.distributed.destroy_process_group()
    assert ways_in(report) == [ONE_OP] * 2


@slow
@on_the_cpu_device
def test_under_all_checks(tmp_path):
    with xpu_core.activate(device="cpu", target="bmg", check="all") as runtime:
        report = patch(model := load_4bit(tmp_path, "qwen3", BF16))
        seeded_gradients(model)
        assert "merge_4bit" in {kernel.name for kernel in runtime.report().kernels}
        assert not runtime.report().check_findings
    assert ways_in(report) == [ONE_OP]
