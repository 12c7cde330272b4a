"""The peak memory of training jobs on the emulated GPU, beside that of a real GPU.

    python benchmarks/emulated_memory.py --device cuda > real.jsonl     # on the machine with the GPU
    python benchmarks/emulated_memory.py --against real.jsonl           # on any machine

`emulated_memory_h100.jsonl` beside this file is the output of an H100. Each job runs two steps in a process of
its own, on a model with random weights.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

VOCABULARY = 32000


def llama(layers, hidden, dtype):
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=hidden,
        intermediate_size=hidden * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=hidden // 64,
        num_key_value_heads=hidden // 256,
        use_cache=False,
    )
    return AutoModelForCausalLM.from_config(config, dtype=dtype)


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=16, lora_dropout=0.05, target_modules="all-linear"))


def language_loss(model, device, batch, length, *, padded=False):
    tokens = torch.randint(model.config.vocab_size, (batch, length), device=device)
    mask = torch.ones_like(tokens)
    mask[0, length // 2 :] = not padded
    return lambda: model(input_ids=tokens, attention_mask=mask, labels=tokens).loss


def full(device):
    """Llama, all weights in float32 with AdamW, bfloat16 autocast"""
    model = llama(8, 512, torch.float32).to(device)
    return model, language_loss(model, device, 4, 512), torch.bfloat16


def lora(device):
    """Llama in bfloat16, LoRA with dropout and checkpointing, a padded batch"""
    model = llama(6, 768, torch.bfloat16).to(device)
    model.gradient_checkpointing_enable()
    model = with_lora(model)
    return model, language_loss(model, device, 6, 512, padded=True), None


def qlora(device):
    """Llama in bitsandbytes' NF4, LoRA, bfloat16 autocast"""
    from peft import prepare_model_for_kbit_training
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    with tempfile.TemporaryDirectory() as folder:
        llama(4, 512, torch.bfloat16).save_pretrained(folder)
        model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="auto")
    model = with_lora(prepare_model_for_kbit_training(model, use_gradient_checkpointing=False))
    return model, language_loss(model, device, 4, 512), torch.bfloat16


def gpt2(device):
    """GPT-2 in float32, with dropout in attention and tied embeddings"""
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=8192, n_embd=384, n_layer=6, n_head=6, use_cache=False)).to(device)
    return model, language_loss(model, device, 2, 1024), None


def encoder(device):
    """`nn.TransformerEncoder`, float16 autocast"""
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    model, x = torch.nn.TransformerEncoder(layer, 8).to(device), torch.randn(32, 256, 256, device=device)
    return model, lambda: model(x).square().mean(), torch.float16


def resnet(device):
    """ResNet-18 in float32"""
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    model, images = ResNetForImageClassification(config).to(device), torch.randn(32, 3, 224, 224, device=device)
    return model, lambda: model(images, labels=torch.zeros(32, dtype=torch.long, device=device)).loss, None


def patched(device):
    """The first job after `patch`"""
    import xpu_core_kernels

    model, loss, dtype = full(device)
    xpu_core_kernels.patch(model)
    return model, loss, dtype


JOBS = {job.__name__: job for job in (full, lora, qlora, gpt2, encoder, resnet, patched)}


def measure(name, device):
    """The peak of each phase. `kept` is what libraries hold once the job's tensors are gone: cuBLAS's workspaces."""
    module, phases = torch.get_device_module(device), {}

    def end(phase):
        phases[phase] = module.max_memory_allocated()
        module.reset_peak_memory_stats()

    model, loss_of, dtype = JOBS[name](device)
    optimizer = torch.optim.AdamW([each for each in model.train().parameters() if each.requires_grad])
    end("load")
    for step in range(2):
        with torch.autocast(device, dtype, enabled=dtype is not None):
            loss = loss_of()
        end(f"forward {step}")
        loss.backward()
        end(f"backward {step}")
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        end(f"optimizer {step}")
    before = module.memory_allocated()
    if device == "cuda":
        torch._C._cuda_clearCublasWorkspaces()
    return {"job": name, "peak": max(phases.values()), "kept": before - module.memory_allocated(), "phases": phases}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--device", choices=("emulated", "cuda", "xpu"), default="emulated")
    parser.add_argument("--against", type=Path, help="the output of a run on a real GPU")
    options = parser.parse_args()
    os.environ["USE_HUB_KERNELS"] = "NO"  # as under emulation
    if len(options.jobs) > 1:
        against = ["--against", options.against] if options.against else []
        for name in options.jobs:
            subprocess.run([sys.executable, __file__, name, "--device", options.device, *against], check=True)
        return
    with contextlib.ExitStack() as stack:
        if options.device == "emulated":
            import xpu_core

            stack.enter_context(xpu_core.activate(target="bmg", emulate_xpu=True))
        result = measure(options.jobs[0], "cuda" if options.device == "cuda" else "xpu")
    if not options.against:
        print(json.dumps(result))
        return
    real = {each["job"]: each for each in map(json.loads, options.against.read_text().splitlines())}[result["job"]]
    peak, real_peak = result["peak"], real["peak"]
    print(
        f"| {JOBS[result['job']].__doc__} | {real_peak >> 20} | {peak >> 20} | {peak / real_peak - 1:+.1%} "
        f"| {peak / (real_peak - real['kept']) - 1:+.1%} |"
    )


if __name__ == "__main__":
    main()
