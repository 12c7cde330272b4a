"""A training step of a Llama with the dimensions of Llama 3.2 1B, from random weights."""

import gc

import torch
import transformers
from liger_kernel.transformers import apply_liger_kernel_to_llama
from measure import extra_gib, wall_ms

import xpu_core_kernels

BATCH, LENGTH = 4, 2048


def _run(variant: str, device: str) -> dict[str, float]:
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        use_cache=False,
    )
    gc.collect()  # What an earlier model left must not count as this one's memory.
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        tokens = torch.randint(config.vocab_size, (BATCH, LENGTH))
    if variant == "ours":
        xpu_core_kernels.patch(model)
    elif variant == "Liger":
        apply_liger_kernel_to_llama(model=model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step() -> torch.Tensor:
        loss: torch.Tensor = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    losses = [step().item() for _ in range(3)]
    held = torch.get_device_module(device).memory_allocated() / 2**30
    return {
        "third_loss": losses[-1],
        "peak_gib": held + extra_gib(step, device),
        "ms": wall_ms({variant: step}, device, repeats=2, rounds=5)[variant],
    }


def training_step(device: str) -> dict[str, dict[str, float]]:
    """Wall time and peak memory. Liger goes last, because its patch changes Transformers for the whole process."""
    results = {variant: _run(variant, device) for variant in ("eager", "ours", "Liger")}
    ours, eager = results["ours"]["third_loss"], results["eager"]["third_loss"]
    if not abs(ours - eager) <= torch.finfo(torch.bfloat16).eps * eager:
        raise SystemExit(f"The patched Llama's third loss is {ours}, and the unpatched one's {eager}.")
    return results
