"""Trains a small pretrained model in 4 bits with and without `patch`, and prints both loss curves.

Any device will do, the CPU device too. The text is this project's licence.
"""

import argparse
from pathlib import Path

import peft
import torch
import transformers
from report import table

import xpu_core_kernels

MODEL, BATCH, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 2, 48


def losses(device: str, steps: int, is_patched: bool) -> list[float]:
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype="bfloat16"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, quantization_config=nf4, device_map=device)
    model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")).train()
    if is_patched:
        xpu_core_kernels.patch(model)
    text = (Path(__file__).parents[2] / "LICENSE").read_text()
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(MODEL)(" ".join(text.split())).input_ids)
    windows, generator = tokens.to(device).unfold(0, LENGTH, 1), torch.Generator().manual_seed(0)
    optimizer, curve = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 5e-4), []
    for _ in range(steps):
        batch = windows[torch.randint(min(len(windows), 4 * LENGTH), (BATCH,), generator=generator)]
        with torch.autocast(device, torch.bfloat16):
            loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        curve.append(loss.item())
        print(f"{'with' if is_patched else 'without'} patch, step {len(curve)}: {curve[-1]:.4f}", flush=True)
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("xpu", "cuda", "cpu"), default="cpu")
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()
    curves = {name: losses(options.device, options.steps, name == "With") for name in ("With", "Without")}
    rows = ([name, *(f"{loss:.3f}" for loss in curve)] for name, curve in curves.items())
    print(table(["Step", *map(str, range(1, options.steps + 1))], rows))


if __name__ == "__main__":
    main()
