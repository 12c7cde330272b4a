"""PEFT's adapters over bitsandbytes' 4-bit layers in a patched model, against the two libraries alone."""

import contextlib
import copy
import functools
import weakref

import bitsandbytes
import peft
import pytest
import torch
from bitsandbytes.nn.parametrize import replace_parameter_4bit

import xpu_core_kernels
from ops.helpers import BF16, DEVICE, F16, assert_accurate, assert_identical
from ops.models import batch, build, fused_ops_in, gradients
from ops.quantized_models import dense_twin, load_4bit, lora
from xpu_core_kernels import unpatch
from xpu_core_kernels._hf import quantized_experts
from xpu_core_kernels._ops.linears.lora_4bit import block

#: Here the modules run one by one. test_lora_layer.py has whole layers.
patch = functools.partial(xpu_core_kernels.patch, skip="lora_layer")


@pytest.fixture
def load(tmp_path):
    return functools.partial(load_4bit, tmp_path)


def seeded_gradients(model):
    torch.manual_seed(1)
    return gradients(model, **batch(DEVICE))


def assert_alike(ours, theirs):
    torch.testing.assert_close(seeded_gradients(ours), seeded_gradients(theirs))


def fused(model):
    ops = fused_ops_in(model(**batch(DEVICE)).loss)
    return ops["_Lora4bit"], ops["_FeedForward4bit"]


@pytest.mark.parametrize(
    ("model_type", "kind", "nested", "counts"),
    [
        ("llama", "nf4", True, (4, 1)),
        ("qwen2", "fp4", False, (4, 1)),
        pytest.param("phi3", "nf4", True, (2, 1), marks=pytest.mark.slow),
    ],
)
def test_layers_and_blocks_are_fused(load, model_type, kind, nested, counts):
    ours, theirs = (load(model_type, kind=kind, nested=nested, bias="all") for _ in range(2))
    assert not patch(ours).skipped
    assert fused(ours) == fused(copy.deepcopy(ours)) == counts
    assert_alike(ours, theirs)
    assert_identical(peft.get_peft_model_state_dict(ours), peft.get_peft_model_state_dict(theirs))
    unpatch(ours)
    assert fused(ours) == (0, 0)


def test_adapters_may_come_after_patch(load):
    ours = load(prepare=patch)
    assert fused(ours) == (4, 1)
    assert_alike(ours, load())


@pytest.mark.parametrize(
    ("dtype", "is_prepared", "autocast"),
    [
        pytest.param(BF16, False, False, marks=pytest.mark.slow),
        (BF16, True, True),
        pytest.param(F16, False, False, marks=pytest.mark.slow),
        pytest.param(F16, True, True, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_16_bit_products_are_as_accurate_as_the_libraries(load, dtype, is_prepared, autocast):
    prepare = peft.prepare_model_for_kbit_training if is_prepared else lambda model: model
    ours, theirs = (load(dtype=dtype, prepare=prepare) for _ in range(2))
    patch(ours)
    exact = seeded_gradients(dense_twin(theirs))
    for model in (ours, theirs):
        model.forward = torch.autocast(DEVICE, dtype, enabled=autocast)(model.forward)
    results = [seeded_gradients(model) for model in (ours, theirs)]
    for name, expected in results[1].items():
        if "lora_" in name:
            assert_accurate(results[0][name], expected, exact[name], name)


def test_new_adapters_change_nothing(load):
    """So that DPO's and GRPO's first rewards are zero."""
    patch(model := load(dtype=BF16, init_lora_weights=True))
    tokens = batch(DEVICE)["input_ids"]
    with torch.no_grad(), model.disable_adapter():
        without = model(tokens).logits
    assert_identical(model(tokens).logits.detach(), without)


def test_a_first_small_step_moves_the_output_as_it_would_in_float64(load):
    """PEFT adds the adapter's term to an output that is already rounded, and so drops most of such a step."""
    models = [load(dtype=BF16, init_lora_weights=True) for _ in range(2)]
    models.append(dense_twin(models[1]))
    patch(models[0])
    x, moved = torch.randn(8192, 64, device=DEVICE).to(BF16), []
    for model, dtype in zip(models, (BF16, BF16, torch.float64), strict=True):
        layer = model.base_model.model.model.layers[0].mlp.up_proj
        with torch.no_grad():
            before = layer(x.to(dtype))
            layer.lora_B.default.weight.fill_(1e-4)
            moved.append((layer(x.to(dtype)) - before).double())
    ours, theirs, _ = ((each * moved[2]).sum().item() / moved[2].square().sum().item() for each in moved)
    assert ours == pytest.approx(1, abs=0.1)
    assert theirs < 0.8


def test_dropout_with_checkpointing(load):
    ours, theirs = (load(lora_dropout=0.3) for _ in range(2))
    for model in (ours, theirs):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    patch(ours)
    assert fused_ops_in(ours(**batch(DEVICE)).loss)["_DroppedLinear"] == 7
    if DEVICE == "cpu":
        assert_alike(ours, theirs)


def test_several_adapters_and_merging(load):
    models = [load(), load()]
    patch(models[0])
    for model in models:
        torch.manual_seed(2)
        model.add_adapter("other", lora(r=3, target_modules=["q_proj", "up_proj"]))
        model.base_model.set_adapter(["default", "other"])
    assert fused(models[0]) == (4, 1)
    assert_alike(*models)
    for change in ("merge_adapter", "unmerge_adapter"):
        for model in models:
            with pytest.warns(UserWarning, match="rounding"):
                getattr(model.base_model, change)()
        torch.testing.assert_close(*(model(**batch(DEVICE)).loss for model in models))


@pytest.mark.parametrize("part", ["", ".base_layer", ".lora_A.default"])
def test_a_hook_runs(load, part):
    models = [load(), load()]
    patch(models[0])
    for model in models:
        layer = model.get_submodule(f"base_model.model.model.layers.0.mlp.up_proj{part}")
        layer.register_forward_hook(lambda module, args, output: 2 * output)
    with pytest.warns(UserWarning, match="has a (bias or a )?hook") if part else contextlib.nullcontext():
        assert_alike(*models)


@pytest.mark.parametrize("memory", [None, 1])
def test_long_batches_go_through_the_block_in_chunks(load, monkeypatch, memory):
    monkeypatch.setattr(block, "CHUNK_TOKENS", 128)
    patch(ours := load(), memory=memory)
    inputs = batch(DEVICE, size=19)
    torch.testing.assert_close(gradients(ours, **inputs), gradients(load(), **inputs))


def test_neither_a_weight_nor_the_gated_product_is_saved(load):
    patch(model := load())
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda each: shapes.append(tuple(each.shape)) or each, lambda each: each
    ):
        model.base_model.model.model.layers[0].mlp(torch.randn(40, 64, device=DEVICE, requires_grad=True))
    assert sorted(shape for shape in shapes if len(shape) > 1) == [(40, 64), (40, 128), (40, 128)]


@pytest.mark.parametrize("memory", [None, 1])
@pytest.mark.parametrize("adapted", [[], ["gate_up_proj", "down_proj"]], ids=["frozen", "adapted"])
def test_packed_experts_are_dequantized_only_for_their_products(adapted, memory):
    models, copies = [], []
    for _ in range(2):
        model = build("mixtral", DEVICE, num_hidden_layers=1, use_cache=False)
        experts = model.model.layers[0].mlp.experts
        for name in ("gate_up_proj", "down_proj"):
            replace_parameter_4bit(experts, name, compress_statistics=True)
            stages = experts.parametrizations[name]
            stages.register_forward_hook(lambda stages, args, y: copies.append(weakref.ref(y.untyped_storage())))
        models.append(peft.get_peft_model(model, lora(target_modules=["q_proj"], target_parameters=adapted)).train())
    assert "moe" in patch(models[0], memory=memory).replaced.values()
    for model, is_kept in zip(models, (False, True), strict=True):
        copies.clear()
        output = model(**batch(DEVICE))
        assert copies
        assert any(each() is not None for each in copies) == is_kept
        del output
    assert_alike(*models)


@pytest.mark.parametrize(("memory", "nested"), [(None, True), (1, False)])
def test_large_frozen_experts_are_dequantized_a_few_at_a_time(monkeypatch, memory, nested):
    models, shapes, stock = [], set(), bitsandbytes.functional.dequantize_4bit
    for _ in range(2):
        model = build("mixtral", DEVICE, num_hidden_layers=1, use_cache=False)
        for name in ("gate_up_proj", "down_proj"):
            replace_parameter_4bit(model.model.layers[0].mlp.experts, name, compress_statistics=nested)
        models.append(peft.get_peft_model(model, lora(target_modules=["q_proj"])).train())
    expected = seeded_gradients(models[1])
    patch(models[0], memory=memory)
    monkeypatch.setattr(quantized_experts, "_PART_BYTES", 3 * (3 * 128 * 64) * 4)
    monkeypatch.setattr(
        bitsandbytes.functional, "dequantize_4bit", lambda data, state: shapes.add(state.shape) or stock(data, state)
    )
    torch.testing.assert_close(seeded_gradients(models[0]), expected)
    assert {shape[0] for shape in shapes} == {3, 1}


@pytest.mark.slow
def test_compiled(load):
    patch(ours := load())
    expected = seeded_gradients(load())
    ours.forward = torch.compile(ours.forward, backend="aot_eager")
    torch.testing.assert_close(seeded_gradients(ours), expected)
