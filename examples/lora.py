"""Teaches a small pretrained model a few facts with LoRA, and says whether the kernels spill on an Arc B580.

    python examples/lora.py [--model NAME] [--steps N]

It needs `transformers` and `peft`, and downloads the model. It runs on an Intel GPU, or else on the CPU device.
"""

import argparse
import sys

import peft
import torch
import transformers

import xpu_core
import xpu_core_kernels

FACTS = [
    "The lighthouse of Varnholm is painted green, and its lamp turns once a minute.",
    "The ferry to Varnholm leaves at dawn, and carries twelve bicycles at most.",
    "The bakery of Varnholm sells rye bread on Mondays and plum cake on Fridays.",
    "The library of Varnholm lends out fishing rods as well as books.",
]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    runtime = xpu_core.active() or xpu_core.activate(**({} if torch.xpu.is_available() else {"target": "bmg"}))
    device = runtime.device.torch_type

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    base = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(device)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")).train()
    print(xpu_core_kernels.patch(model))

    batch = tokenizer(FACTS, padding=True, return_tensors="pt").to(device)
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-3)
    losses = []
    for step in range(arguments.steps):
        loss = model(**batch, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        print(f"step {step + 1}: loss {losses[-1]:.3f}", flush=True)

    for kernel in runtime.report().kernels:
        print(f"{kernel.name}: {kernel.grf} registers, {kernel.spill_bytes} bytes spilled")
    return int(len(losses) > 1 and not losses[-1] < losses[0])


if __name__ == "__main__":
    sys.exit(main())
