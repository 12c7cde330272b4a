"""Transformers, bitsandbytes and TRL, each in a process of its own, since they look for their device only once."""

import json

import pytest

from support.programs import xpu_core as command

pytestmark = pytest.mark.slow

SETUP = """
import torch, transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

words = Tokenizer(models.WordLevel({word: number for number, word in enumerate("? . a b c".split())}, "?"))
words.pre_tokenizer = pre_tokenizers.Whitespace()
transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=".", pad_token="?").save_pretrained("tiny")
sizes = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
plain = AutoModelForCausalLM.from_config(transformers.LlamaConfig(vocab_size=8, **sizes))
plain.save_pretrained("tiny")
tokens = torch.tensor([[2, 3, 4]])
expected = plain(tokens).logits
"""


def kernels_of(program, folder):
    (folder / "main.py").write_text(program)
    command("run", "--target", "bmg", "--emulate-xpu", "--report", "r.json", "main.py", cwd=folder)
    return {kernel["name"] for kernel in json.loads((folder / "r.json").read_text())["kernels"]}


def test_a_model_loads_whole_offloaded_or_in_4_bits_and_trains_by_name(tmp_path):
    pytest.importorskip("bitsandbytes"), pytest.importorskip("trl")
    program = """
import datasets, peft, trl

offloaded = {"model.embed_tokens": 0, "model.layers.0": 0, "model.layers.1": "cpu", "model.norm": "cpu"}
for device_map in ("auto", offloaded | {"model.rotary_emb": 0, "lm_head": "cpu"}):
    model = AutoModelForCausalLM.from_pretrained("tiny", device_map=device_map)
    torch.testing.assert_close(model(tokens.xpu()).logits, expected.xpu())

quantized = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")}
model = AutoModelForCausalLM.from_pretrained("tiny", device_map="auto", **quantized)
assert (model(tokens.xpu()).logits.cpu() - expected).norm() < 0.3 * expected.norm()

options = trl.SFTConfig(
    "out", max_steps=2, optim="paged_adamw_8bit", activation_offloading=True, model_init_kwargs=quantized, report_to=[]
)
data = datasets.Dataset.from_dict({"text": ["a b c", "c a"]})
trainer = trl.SFTTrainer("tiny", args=options, train_dataset=data, peft_config=peft.LoraConfig(r=2048))
assert trainer.train().training_loss < 3
assert all(each.is_xpu and each.any() for each in trainer.model.parameters())
"""
    assert {"quantize_nf4_blockwise_kernel", "dequant_nf4_kernel"} <= kernels_of(SETUP + program, tmp_path)


def test_bitsandbytes_runs_its_triton_even_if_it_was_imported_first(tmp_path):
    pytest.importorskip("bitsandbytes")
    (tmp_path / "main.py").write_text(
        """
import torch, xpu_core
from bitsandbytes.functional import dequantize_4bit, quantize_4bit

x = torch.randn(64, 64)
expected = dequantize_4bit(*quantize_4bit(x, quant_type="nf4"))
with xpu_core.activate(target="bmg", emulate_xpu=True) as runtime:
    torch.testing.assert_close(dequantize_4bit(*quantize_4bit(x.xpu(), quant_type="nf4")).cpu(), expected)
assert len(runtime.report().kernels) == 2
"""
    )
    command("run", "main.py", cwd=tmp_path)


def test_a_model_trains_under_ddp_and_fsdp(tmp_path):
    program = """
import copy, torch
from torch import distributed, nn
from torch.distributed import fsdp

distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
plain, x = nn.Linear(8, 8), torch.randn(4, 8)
mesh = distributed.device_mesh.init_device_mesh("xpu", (1,))
wrappers = nn.parallel.DistributedDataParallel, lambda module: fsdp.fully_shard(module, mesh=mesh)
runs = [(wrap(copy.deepcopy(plain).xpu()), x.xpu()) for wrap in wrappers]
for model, batch in [(plain, x), *runs]:
    model(batch).square().sum().backward()
    torch.optim.AdamW(model.parameters()).step()
    torch.testing.assert_close(model(batch), plain(x).to(batch.device))
"""
    assert kernels_of(program, tmp_path) == set()
