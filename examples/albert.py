"""ALBERT through torch.compile on an Intel GPU or the CPU device, checked against eager PyTorch.

    python examples/albert.py                      # both tasks at base size, with random weights
    xpu-core run --target pvc --build-only --report albert.json examples/albert.py --size xxlarge

It needs `transformers`. The only line that has to do with xpu-core is the call of `torch.compile`.
"""

import argparse
import sys
from collections.abc import Callable
from typing import Any

import torch
from transformers import AlbertConfig, AlbertForMaskedLM, AlbertForQuestionAnswering

import xpu_core

TOLERANCE = 1e-5
TASKS = ("masked-lm", "question-answering")
# Hidden size, heads, layers, vocabulary, batch, sequence length.
SIZES = {
    "tiny": (64, 2, 2, 500, 2, 32),
    "base": (768, 12, 12, 30000, 2, 128),
    "xxlarge": (4096, 64, 12, 30000, 4, 512),
}


def make(task: str, size: str, device: str, *, weights: bool = True) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    """A model and one batch. Without `weights` the parameters are never written, so they take no memory."""
    hidden, heads, layers, vocabulary, batch, length = SIZES[size]
    config = AlbertConfig(
        hidden_size=hidden,
        intermediate_size=4 * hidden,
        num_attention_heads=heads,
        num_hidden_layers=layers,
        vocab_size=vocabulary,
    )
    torch.manual_seed(0)
    with torch.device("cpu" if weights else "meta"):
        model: Any = (AlbertForMaskedLM if task == "masked-lm" else AlbertForQuestionAnswering)(config)
    model = model.to(device) if weights else model.to_empty(device=device)
    inputs = {"input_ids": torch.randint(vocabulary, (batch, length))}
    if task == "question-answering":
        inputs |= {name: torch.randint(length, (batch,)) for name in ("start_positions", "end_positions")}
    return model.train(task == "question-answering"), {name: tensor.to(device) for name, tensor in inputs.items()}


def step(model: torch.nn.Module, run: Callable[..., Any], inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Inference, or a forward and a backward pass: the outputs, the loss and every gradient, by name."""
    model.zero_grad()
    with torch.set_grad_enabled(model.training):
        output = run(**inputs)
    if model.training:
        output.loss.backward()
    gradients = {f"gradient of {name}": p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {name: tensor.detach() for name, tensor in output.items()} | gradients


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--task", choices=TASKS, help="default: both")
    parser.add_argument("--size", choices=SIZES, default="base")
    arguments = parser.parse_args()
    device = "xpu" if torch.xpu.is_available() else "cpu"
    runtime = xpu_core.active()
    build_only = runtime is not None and runtime.config.build_only

    failed = False
    for task in [arguments.task] if arguments.task else TASKS:
        model, inputs = make(task, arguments.size, device, weights=not build_only)
        got = step(model, torch.compile(model, backend="xpu_core"), inputs)
        if build_only:
            print(f"{task}: built, not run")
            continue
        expected = step(model, model, inputs)
        worst = torch.stack([(got[name] - tensor).abs().max() for name, tensor in expected.items()]).max().item()
        print(f"{task}: {len(expected)} tensors, at most {worst:.1e} from eager")
        failed |= not worst <= TOLERANCE
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
