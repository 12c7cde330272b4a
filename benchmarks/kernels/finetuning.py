"""Fine-tuning in bfloat16, on an Intel or NVIDIA GPU: a LoRA step, preference losses, and the longest sequences.

It needs PEFT, TRL and Liger-Kernel. Liger's patches change Transformers for the whole process, so its models come last.
"""

import argparse
import gc
import os
from collections.abc import Iterator

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import measure
import models
import preferences
import torch
from report import steps_table, table

PARTS = ("losses", "longest", "lora", "trl")
BUDGET_GIB, GRAIN, MOST_TOKENS = 12, 1024, 131072
Rows = dict[str, dict[str, float]]


def _checked_table(title: str, rows: Rows) -> str:
    models.require_alike(title, {name: row["loss"] for name, row in rows.items()})
    return steps_table(title, rows)


def longest(kind: str, variant: str, device: str) -> int:
    """By bisection, with the allocator held to the budget."""
    import trainers

    gpu = torch.get_device_module(device)
    step = trainers.lora_step(kind, variant, device)
    gc.collect()
    gpu.set_per_process_memory_fraction(BUDGET_GIB * 2**30 / gpu.get_device_properties().total_memory)
    fits, fails = 0, MOST_TOKENS + GRAIN
    step(GRAIN)  # The optimizer gets its state.
    while fails - fits > GRAIN:
        length = (fits + fails) // 2 // GRAIN * GRAIN
        gpu.empty_cache()
        try:
            step(length)
            fits = length
        except torch.OutOfMemoryError:
            fails = length
    gpu.set_per_process_memory_fraction(1.0)
    return fits


def tables(parts: list[str], device: str) -> Iterator[str]:
    if "losses" in parts:
        for title, rows in preferences.run(device):
            yield _checked_table(title, rows)
    if "longest" in parts:
        kinds = ("PEFT", "SFT", "DPO")
        lengths = [[kind, *(str(longest(kind, each, device)) for each in ("eager", "ours"))] for kind in kinds]
        yield table([f"Tokens in {BUDGET_GIB} GiB", "Without", "With patch"], lengths)
    steps = {}
    if "lora" in parts:
        steps["Llama 1B, LoRA"] = lambda variant: models.run("Llama 1B", variant, device, lora=True)
    if "trl" in parts:
        import trainers

        for kind in ("DPO", "GRPO"):
            steps[f"Qwen3 0.6B, TRL's {kind}"] = lambda variant, kind=kind: trainers.run(kind, variant, device)
    results = {title: {variant: run(variant) for variant in ("eager", "ours")} for title, run in steps.items()}
    for title, run in steps.items():
        yield _checked_table(title, results[title] | {"Liger": run("Liger")})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run")
    parts, device = parser.parse_args().only, measure.find_gpu()
    print(torch.get_device_module(device).get_device_name())
    for each in tables(parts, device):
        print(f"\n{each}", flush=True)


if __name__ == "__main__":
    main()
