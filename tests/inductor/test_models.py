"""Whole models against eager PyTorch, on the CPU device."""

import copy

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.testing import assert_close

from inductor.helpers import ours
from inductor.resnet import ResNet18
from ops.helpers import assert_accurate


@pytest.mark.slow
@torch.no_grad()
def test_distilgpt2_writes_eagers_text(launches):
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer("The register file of a graphics processor", return_tensors="pt").input_ids
    runs, tokens, steps = [ours(model, dynamic=True, fullgraph=True), model, copy.deepcopy(model).double()], prompt, []
    for _ in range(12):
        steps.append([run(tokens, use_cache=False).logits[0] for run in runs])
        tokens = torch.cat([tokens, steps[-1][0][-1].argmax().view(1, 1)], 1)
    greedy = model.generate(prompt, max_new_tokens=12, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    assert tokenizer.decode(tokens[0]) == tokenizer.decode(greedy[0])
    got, expected, exact = map(torch.cat, zip(*steps, strict=True))
    assert_accurate(got, expected, exact)


@pytest.mark.slow
@torch.no_grad()
def test_resnet18_gives_eagers_classes(launches):
    model = ResNet18().eval()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    # Patches of colour, from coarse to fine, which fall into different classes.
    images = torch.cat([torch.nn.functional.interpolate(torch.randn(1, 3, n, n), 224) for n in (2, 7, 28, 112)])
    got, expected = ours(model, fullgraph=True)(images), model(images)
    assert len(set(expected.argmax(1).tolist())) > 1
    assert torch.equal(got.topk(5).indices, expected.topk(5).indices)
    assert_accurate(got, expected, model.double()(images.double()))


def assert_trains_as_eager(model, **batch):
    def losses(model, wrap):
        optimizer, run, seen = torch.optim.AdamW(model.parameters(), lr=1e-3), wrap(model), []
        for _ in range(5):
            optimizer.zero_grad()
            seen.append(run(**batch).loss)
            seen[-1].backward()
            optimizer.step()
        return torch.stack(seen).detach()

    expected = losses(copy.deepcopy(model), lambda model: model)
    assert expected[-1] < 0.95 * expected[0]
    assert_close(losses(model, lambda model: ours(model, fullgraph=True)), expected, rtol=0, atol=1e-5)


SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}


def test_llama_trains(launches):
    config = transformers.LlamaConfig(**SMALL, num_key_value_heads=2, vocab_size=300, use_cache=False)
    tokens = torch.randint(300, (2, 24))
    assert_trains_as_eager(transformers.LlamaForCausalLM(config), input_ids=tokens, labels=tokens)


def test_vit_trains(launches):
    config = transformers.ViTConfig(**SMALL, image_size=32, patch_size=8, num_labels=5)
    model = transformers.ViTForImageClassification(config)
    assert_trains_as_eager(model, pixel_values=torch.randn(4, 3, 32, 32), labels=torch.tensor([0, 3, 1, 4]))
