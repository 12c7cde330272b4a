"""A training step of models with the dimensions of Llama 3.2 1B and Qwen3 0.6B, from random weights."""

import gc

import torch
import transformers
from liger_kernel.transformers import apply_liger_kernel_to_llama, apply_liger_kernel_to_qwen3
from measure import extra_gib, wall_ms

import xpu_core_kernels

BATCH, LENGTH = 4, 2048
_SHARED = {"num_key_value_heads": 8, "tie_word_embeddings": True, "use_cache": False}
_LLAMA = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
_QWEN = {"vocab_size": 151936, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
MODELS = {
    "Llama 1B": (transformers.LlamaConfig(num_attention_heads=32, **_LLAMA, **_SHARED), apply_liger_kernel_to_llama),
    "Qwen3 0.6B": (transformers.Qwen3Config(num_attention_heads=16, **_QWEN, **_SHARED), apply_liger_kernel_to_qwen3),
}


def run(name: str, variant: str, device: str) -> dict[str, float]:
    config, apply_liger = MODELS[name]
    gc.collect()  # What an earlier model left must not count as this one's memory.
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        tokens = torch.randint(config.vocab_size, (BATCH, LENGTH))
    if variant.startswith("ours"):
        xpu_core_kernels.patch(model)
    elif variant == "Liger":
        apply_liger(model=model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    forward = torch.compile(model, fullgraph=True) if variant.endswith("compiled") else model

    def step() -> torch.Tensor:
        loss: torch.Tensor = forward(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    losses = [step().item() for _ in range(3)]
    held = torch.get_device_module(device).memory_allocated() / 2**30
    result = {
        "third_loss": losses[-1],
        "peak_gib": held + extra_gib(step, device),
        "ms": wall_ms({variant: step}, device, repeats=2, rounds=5)[variant],
    }
    torch.compiler.reset()
    return result


def training_steps(device: str) -> dict[str, dict[str, dict[str, float]]]:
    """Wall time and peak memory. Liger goes last, because its patch changes Transformers for the whole process."""
    results = {name: {variant: run(name, variant, device) for variant in ("eager", "ours")} for name in MODELS}
    results["Llama 1B"]["ours, compiled"] = run("Llama 1B", "ours, compiled", device)
    for name, variants in results.items():
        eager = variants["eager"]["third_loss"]
        for variant, row in variants.items():
            if not abs(row["third_loss"] - eager) <= torch.finfo(torch.bfloat16).eps * eager:
                raise SystemExit(f"{name}, {variant}: the third loss is {row['third_loss']}, and not {eager}.")
        variants["Liger"] = run(name, "Liger", device)
    return results
