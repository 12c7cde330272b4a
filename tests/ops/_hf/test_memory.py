"""`patch(memory=...)`, and the inputs of checkpointed layers on the host."""

import collections
import contextlib
import copy
import gc
import io
import weakref

import peft
import pytest
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import CheckpointError

import xpu_core
from ops.helpers import DEVICE, assert_identical
from ops.models import VOCABULARY, batch, build, gradients
from xpu_core_kernels import InputError, InputTypeError, UnsupportedError, patch, unpatch
from xpu_core_kernels._hf.memory import offload
from xpu_core_kernels._hf.memory.budget import parse_limit

LAYERS = 6
#: The tests of the budget itself need few of the kernels.
HEAD = ["linear_cross_entropy"]


def model_on(device=DEVICE, **settings):
    model = build("llama", device, num_hidden_layers=LAYERS, use_cache=False, **settings)
    model.runs = runs = collections.Counter()
    for index, layer in enumerate(model.model.layers):
        layer.self_attn.register_forward_pre_hook(lambda *args, index=index: runs.update([index]))
    return model


def recomputed(model, step):
    model.runs.clear()
    step()
    return [index for index, count in model.runs.items() if count > 1]


def seeded_gradients(model, size=4):
    torch.manual_seed(1)
    return gradients(model, **batch(model.device, size=size))


@pytest.fixture
def gpu():
    """PyTorch's module for a GPU, or for the emulated one."""
    with xpu_core.activate(target="bmg", emulate_xpu=True) if DEVICE == "cpu" else contextlib.nullcontext():
        yield "xpu" if DEVICE == "cpu" else DEVICE


def peak_of(device, step):
    module = torch.get_device_module(device)
    gc.collect()
    module.reset_peak_memory_stats()
    step()
    return module.max_memory_allocated()


@pytest.mark.parametrize(("memory", "expected"), [(1, list(range(LAYERS))), ("1 TiB", []), ("auto", [])])
@pytest.mark.parametrize("autocast", [False, True])
def test_the_gradients_are_the_same_whatever_is_recomputed(memory, expected, autocast):
    ours, theirs = (model_on(attention_dropout=0.2, attn_implementation="eager") for _ in range(2))
    patch(ours, memory=memory, only=[])
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast, cache_enabled=False):
        results = [(seeded_gradients(model), torch.rand(3, device=DEVICE)) for model in (ours, theirs)]
    torch.testing.assert_close(*results, rtol=0, atol=0 if DEVICE == "cpu" else 1e-6)
    assert [index for index, count in ours.runs.items() if count > 1] == expected


@pytest.mark.parametrize("only", [[], pytest.param(HEAD, marks=pytest.mark.slow)], ids=["logits", "fused"])
def test_each_batch_keeps_what_fits_and_no_more(gpu, only):
    model, counts = model_on(gpu), []
    patch(model, memory=1, only=only)
    with pytest.warns(UserWarning, match="more than memory= allows"):
        least = max(peak_of(gpu, lambda size=size: seeded_gradients(model, size)) for size in (1, 128, 1))
    budget = least + 3 * 128 * 16 * 64 * 4 * 16
    patch(model, memory=budget, only=only)
    for size in (128, 4, 90, 128):
        model.runs.clear()
        assert peak_of(gpu, lambda size=size: seeded_gradients(model, size)) <= budget
        again = [index for index, count in model.runs.items() if count > 1]
        assert again == list(range(len(again)))
        counts.append(len(again))
    assert LAYERS > counts[0] == counts[3] > counts[2] > counts[1] == 0


def test_two_forward_passes_share_the_budget(gpu):
    def step():
        model.zero_grad()
        sum(model(**batch(gpu, size=64)).loss for _ in range(2)).backward()

    patch(model := model_on(gpu), memory="auto", only=[])
    budget = int(0.7 * peak_of(gpu, step))
    patch(model, memory=budget, only=[])
    assert peak_of(gpu, step) <= budget


@pytest.mark.slow
def test_logits_that_are_read_after_all_get_room(gpu):
    def step():
        model.zero_grad()
        output = model(**batch(gpu, size=8))
        (output.loss + output.logits.float().log_softmax(-1).mean()).backward()

    patch(model := model_on(gpu, vocab_size=16 * VOCABULARY), memory="auto", only=HEAD)
    budget = peak_of(gpu, step) - 1
    patch(model, memory=budget, only=HEAD)
    assert peak_of(gpu, step) <= budget


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_users_checkpointing_stands_and_its_inputs_wait_on_the_host(gpu, reentrant, monkeypatch):
    monkeypatch.setattr(offload, "_LEAST_BYTES", 0)
    monkeypatch.setattr(offload, "_LEAST_WIDTH", 0)
    held, results, model = [], [], model_on(gpu)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    seeded_gradients(model)
    for only in ([], ["offload"]):
        patch(model, only=only)
        loss = model(**batch(gpu, size=32)).loss
        held.append(torch.get_device_module(gpu).memory_allocated())
        del loss
    assert held[0] - held[1] >= (LAYERS - 1) * 32 * 16 * 64 * 4
    for only in ([], ["offload"]):
        patch(model, only=only)
        assert recomputed(model, lambda: results.append(seeded_gradients(model))) == list(range(LAYERS))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("memory", [1, "auto"])
def test_a_retained_graph_gives_its_gradients_again_and_nothing_outlives_it(memory):
    patch(model := model_on(), memory=memory, only=[])
    inputs = []
    model.model.layers[2].register_forward_pre_hook(
        lambda layer, args: inputs.append(weakref.ref(args[0].untyped_storage()))
    )
    loss, weight = model(**batch(DEVICE)).loss, model.model.layers[0].mlp.up_proj.weight
    assert_identical(*(torch.autograd.grad(loss, weight, retain_graph=True)[0] for _ in range(2)))
    assert inputs[0]() is not None or (memory == 1 and DEVICE != "cpu")  # It then waits on the host.
    del loss
    assert inputs[0]() is None


def test_a_saved_tensor_that_is_changed_in_place_is_noticed():
    patch(model := model_on(), memory="auto", only=[])
    loss = model(**batch(DEVICE)).loss
    with torch.no_grad():
        model.model.layers[3].input_layernorm.weight.add_(1)
    with pytest.raises(CheckpointError, match="modified by an inplace operation"):
        loss.backward()


def test_the_budget_outlasts_new_adapters_and_a_trainers_checkpointing(tmp_path):
    patch(base := model_on(), memory="1GiB", only=[])
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM"))
    settings = {"gradient_checkpointing": True, "max_steps": 1, "use_cpu": DEVICE == "cpu", "report_to": []}
    rows = [{name: each[0].cpu() for name, each in batch("cpu").items()}] * 2
    trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **settings), train_dataset=rows)
    assert recomputed(base, trainer.train) == []
    unpatch(trainer)
    assert len(recomputed(base, lambda: seeded_gradients(model))) == LAYERS


def test_unpatch_switches_off_the_checkpointing_that_patch_switched_on():
    patch(model := model_on(), memory=1, only=[])
    unpatch(model)
    assert recomputed(model, lambda: seeded_gradients(model)) == []


def test_a_copy_and_a_saved_model_checkpoint_every_layer():
    patch(model := build("llama", DEVICE, use_cache=False), memory="auto", only=[])
    torch.save(model, file := io.BytesIO())
    assert b"xpu_core_kernels._" not in file.getvalue()
    for other in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert all(layer.gradient_checkpointing for layer in other.model.layers)
        torch.testing.assert_close(seeded_gradients(other), seeded_gradients(model))


@pytest.mark.slow
@pytest.mark.parametrize("memory", [1, "auto"])
def test_under_fsdp(memory, tmp_path):
    model, backend = build("llama", DEVICE, use_cache=False), "gloo" if DEVICE == "cpu" else None
    expected = seeded_gradients(copy.deepcopy(model))
    patch(model, memory=memory, only=[])
    torch.distributed.init_process_group(backend, f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=init_device_mesh(DEVICE, (1,)), reshard_after_forward=True)
        results = {
            name: each if name == "loss" else each.full_tensor() for name, each in seeded_gradients(model).items()
        }
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(results, expected)


@pytest.mark.slow
def test_compiled():
    """Not Llama: if Hugging Face's `kernels` is installed, its checkpointed layers break the graph even unpatched."""
    model = build("gpt2", DEVICE, use_cache=False, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    model.loss_type = "ForCausalLM"  # Without it Transformers logs a warning, which cannot be compiled.
    patch(model, memory="auto")
    expected = seeded_gradients(model)
    model.forward = torch.compile(model.forward, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(seeded_gradients(model), expected)


def test_sizes():
    sizes = ["11GiB", " 1.5 GB ", "512mib", 2**30, 1e9, "AUTO"]
    assert list(map(parse_limit, sizes)) == [11 * 2**30, 15 * 10**8, 2**29, 2**30, 10**9, "auto"]


@pytest.mark.parametrize(
    "memory", ["", "lots", "1,5GiB", "11 GiB or so", "-1GiB", 0, 0.9, float("nan"), True, [1]], ids=repr
)
def test_a_bad_size_is_refused_before_anything_changes(memory):
    model = build("llama", "meta")
    with pytest.raises(InputTypeError if isinstance(memory, bool | list) else InputError, match='such as "11GiB"'):
        patch(model, memory=memory)
    assert type(model) is transformers.LlamaForCausalLM


def test_a_model_without_checkpointing_is_refused():
    with pytest.raises(UnsupportedError, match="supports gradient checkpointing"):
        patch(torch.nn.Sequential(torch.nn.LayerNorm(8)), memory="auto")
