"""Steps of TRL's own trainers, with their defaults: mixed precision, gradient checkpointing and fused AdamW."""

import copy
import gc
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import datasets
import models
import torch
import transformers
import trl
import words

import xpu_core_kernels

SEQUENCES, PROMPT, COMPLETION = 8, 256, 768
WARM_STEPS, STEPS = 3, 8


class _Clock(transformers.TrainerCallback):
    def __init__(self, device: str) -> None:
        self.gpu, self.times = torch.get_device_module(device), []

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        self.gpu.synchronize()
        self.times.append(time.perf_counter())
        if len(self.times) == WARM_STEPS:
            self.gpu.reset_peak_memory_stats()


class _GRPOWithoutGeneration(trl.GRPOTrainer):
    def _prepare_inputs(self, batch: object) -> dict[str, torch.Tensor]:
        device, generator = self.model.device, torch.Generator().manual_seed(0)
        inputs = {
            "advantages": torch.linspace(-1, 2, SEQUENCES),
            "num_items_in_batch": torch.tensor(SEQUENCES * COMPLETION),
        }
        for name, length in (("prompt", PROMPT), ("completion", COMPLETION)):
            ids = torch.randint(self.model.config.vocab_size, (SEQUENCES, length), generator=generator)
            inputs |= {f"{name}_ids": ids, f"{name}_mask": torch.ones_like(ids)}
        return {name: each.to(device) for name, each in inputs.items()}


def _trainer(kind: str, model: Any, variant: str, **given: Any) -> Any:
    prompt, good, bad = words.text(PROMPT, 1), words.text(COMPLETION - 1, 3), words.text(COMPLETION - 1, 7)
    row = {"prompt": prompt} | {"DPO": {"chosen": good, "rejected": bad}, "SFT": {"completion": good}}.get(kind, {})
    arguments = getattr(trl, f"{kind}Config")(
        tempfile.gettempdir(),
        per_device_train_batch_size=SEQUENCES // 2 if kind == "DPO" else SEQUENCES,
        max_steps=STEPS,
        use_liger_kernel=variant == "Liger",
        use_cpu=model.device.type == "cpu",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    make = _GRPOWithoutGeneration if kind == "GRPO" else getattr(trl, f"{kind}Trainer")
    data = datasets.Dataset.from_list([row] * SEQUENCES)
    trainer = make(model, args=arguments, train_dataset=data, processing_class=words.tokenizer(), **given)
    trainer.remove_callback(transformers.PrinterCallback)
    if variant == "ours":
        xpu_core_kernels.patch(trainer)
    return trainer


def run(kind: str, variant: str, device: str) -> dict[str, float]:
    gc.collect()
    model, clock = models.build("Qwen3 0.6B", device), _Clock(device)
    given = {"ref_model": copy.deepcopy(model)} if kind == "DPO" else {"reward_funcs": lambda **batch: []}
    trainer = _trainer(kind, model, variant, callbacks=[clock], **given)
    trainer.train()
    times = clock.times[WARM_STEPS - 1 :]
    return {
        # The losses of a policy that has hardly moved say little, and its entropy says whether it is the same policy.
        "loss": next(entry["entropy"] for entry in trainer.state.log_history if "entropy" in entry),
        "ms": 1e3 * statistics.median(after - before for before, after in itertools.pairwise(times)),
        "peak_gib": clock.gpu.max_memory_allocated() / 2**30,
    }


def lora_step(kind: str, variant: str, device: str) -> Callable[[int], None]:
    """A step of Llama 1B with LoRA and gradient checkpointing, on one sequence of any length, or for DPO one pair."""
    gc.collect()
    model = models.build("Llama 1B", device, lora=True)
    trainer = None if kind == "PEFT" else _trainer(kind, model, variant)
    if trainer is None and variant == "ours":
        xpu_core_kernels.patch(model)
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], fused=True)

    def step(length: int) -> None:
        optimizer.zero_grad()
        tokens = torch.randint(1000, (2 if kind == "DPO" else 1, length), device=device)
        batch = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        batch |= {"completion_mask": torch.ones_like(tokens)} if kind == "DPO" else {"labels": tokens}
        with torch.autocast(device, torch.bfloat16, enabled=trainer is not None):
            loss = model(**batch).loss if trainer is None else trainer.compute_loss(model, batch)
        loss.backward()
        optimizer.step()

    return step
