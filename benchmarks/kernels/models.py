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


def build(name: str, device: str, lora: bool = False) -> torch.nn.Module:
    """With `lora`, each linear layer but the head has an adapter of rank 16, and PEFT's other defaults."""
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(MODELS[name][0], dtype=torch.bfloat16)
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    return model.train()


def run(name: str, variant: str, device: str, lora: bool = False) -> dict[str, float]:
    config, apply_liger = MODELS[name]
    gc.collect()  # What an earlier model left must not count as this one's memory.
    model = build(name, device, lora)
    tokens = torch.randint(config.vocab_size, (BATCH, LENGTH), device=device)
    if variant.startswith("ours"):
        xpu_core_kernels.patch(model)
    elif variant == "Liger":
        apply_liger(model=model.get_base_model() if lora else model)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-4, fused=True)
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
        "loss": losses[-1],
        "peak_gib": held + extra_gib(step, device),
        "ms": wall_ms({variant: step}, device, repeats=2, rounds=5)[variant],
    }
    torch.compiler.reset()
    return result


def require_alike(title: str, losses: dict[str, float]) -> None:
    """Ours must be within a bfloat16 rounding of the unpatched loss, or of Liger's where there is none."""
    expected = losses.get("eager", losses.get("Liger"))
    for variant, loss in losses.items():
        if variant.startswith("ours") and not abs(loss - expected) <= torch.finfo(torch.bfloat16).eps * abs(expected):
            raise SystemExit(f"{title}, {variant}: the loss is {loss}, and not {expected}.")


def training_steps(device: str) -> dict[str, dict[str, dict[str, float]]]:
    """Wall time and peak memory. Liger goes last, because its patch changes Transformers for the whole process."""
    results = {name: {variant: run(name, variant, device) for variant in ("eager", "ours")} for name in MODELS}
    results["Llama 1B"]["ours, compiled"] = run("Llama 1B", "ours, compiled", device)
    for name, variants in results.items():
        require_alike(name, {variant: row["loss"] for variant, row in variants.items()})
        variants["Liger"] = run(name, "Liger", device)
    return results
