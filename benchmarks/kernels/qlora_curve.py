"""Trains a small pretrained model in 4 bits with and without `patch`, and prints both loss curves.

The CPU device will do, slowly. The text is this project's licence.
"""

import argparse
from pathlib import Path

import peft
import torch
import transformers
from report import table

import xpu_core_kernels

BATCH, LENGTH, ROWS = 4, 64, 10


def losses(name: str, device: str, steps: int, is_patched: bool) -> list[float]:
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype="bfloat16"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(name, quantization_config=nf4, device_map=device)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")).train()
    if is_patched:
        print(xpu_core_kernels.patch(model))
    text = (Path(__file__).parents[2] / "LICENSE").read_text()
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(" ".join(text.split())).input_ids)
    windows, generator = tokens.to(device).unfold(0, LENGTH, 1), torch.Generator().manual_seed(0)
    optimizer, curve = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 5e-4), []
    for _ in range(steps):
        batch = windows[torch.randint(len(windows), (BATCH,), generator=generator)]
        with torch.autocast(device, torch.bfloat16):
            loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        curve.append(loss.item())
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("xpu", "cuda", "cpu"), default="cpu")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    ours, theirs = (losses(options.model, options.device, options.steps, is_patched) for is_patched in (True, False))
    shown = range(0, options.steps, max(options.steps // ROWS, 1))
    print(table(["Step", "With", "Without"], ([str(at + 1), f"{ours[at]:.3f}", f"{theirs[at]:.3f}"] for at in shown)))
    print(f"The largest difference at any step: {max(abs(a - b) for a, b in zip(ours, theirs, strict=True)):.4f}")


if __name__ == "__main__":
    main()
