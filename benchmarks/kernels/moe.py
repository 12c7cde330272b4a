"""Forward plus backward of a layer of experts in bfloat16, against Transformers' own implementations and Liger's.

    python benchmarks/kernels/moe.py [--tokens N] [--seed N]

Liger tunes its kernels at the first call of each shape, which takes minutes. TRITON_CACHE_AUTOTUNING=1 keeps its
choices. Of Transformers' implementations, `batched_mm` copies an expert for each token and does not fit, and `deepgemm`
and `sonicmoe` run other projects' kernels, which it downloads.
"""

import argparse
import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass

import measure
import torch
import transformers
import verify
from torch import Tensor
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from xpu_core_kernels import moe
from xpu_core_kernels._lib.public import FORMULAS

Op = Callable[..., Tensor]
#: Hidden size, inner size, experts, and experts for each token.
SHAPES = {"Qwen3-30B-A3B": (2048, 768, 128, 8), "Mixtral 8x7B": (4096, 14336, 8, 2)}


@dataclass(frozen=True)
class Layer:
    hidden: int
    inner: int
    experts: int
    k: int
    tokens: int
    seed: int
    dtype: torch.dtype = torch.bfloat16

    def inputs(self, device: str) -> list[Tensor]:
        """The same on every call. The router's scores are random, so the experts get about as many tokens each."""
        generator = torch.Generator(device).manual_seed(self.seed)

        def new(*shape: int, scale: float = 1.0) -> Tensor:
            return torch.randn(shape, generator=generator, device=device, dtype=self.dtype).mul_(scale).requires_grad_()

        scores, experts = torch.randn(self.tokens, self.experts, generator=generator, device=device).topk(self.k)
        gate_up = new(self.experts, 2 * self.inner, self.hidden, scale=self.hidden**-0.5)
        down = new(self.experts, self.hidden, self.inner, scale=self.inner**-0.5)
        weights = scores.softmax(1).to(self.dtype).requires_grad_()
        return [new(self.tokens, self.hidden), gate_up, down, experts, weights]

    def formula_and_ours(self) -> tuple[Op, Op]:
        return FORMULAS["moe"], moe

    def operations(self) -> int:
        """Three matrices, each in three matmuls."""
        return 18 * self.tokens * self.k * self.hidden * self.inner


def of_transformers(layer: Layer, implementation: str) -> Op:
    config = transformers.MixtralConfig(
        hidden_size=layer.hidden,
        intermediate_size=layer.inner,
        num_local_experts=layer.experts,
        num_experts_per_tok=layer.k,
        experts_implementation=implementation,
    )
    with torch.device("meta"):
        module = MixtralExperts(config)
    del module.gate_up_proj, module.down_proj

    def run(x: Tensor, gate_up: Tensor, down: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        module.gate_up_proj, module.down_proj = gate_up, down
        return module(x, experts, weights)

    return run


def contenders(layer: Layer) -> dict[str, Op]:
    found = {"ours": moe} | {f"Transformers, {name}": of_transformers(layer, name) for name in ("grouped_mm", "eager")}
    if importlib.util.find_spec("liger_kernel") is None:
        print("Liger is not installed, so it is left out.", file=sys.stderr)
        return found
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    def liger(x: Tensor, gate_up: Tensor, down: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        return LigerFusedMoEFunction.apply(x, gate_up, down, experts.int(), weights)

    return found | {"Liger": liger}


def table_rows(name: str, layer: Layer, device: str) -> list[str]:
    ops = contenders(layer)
    errors = verify.errors(layer, ops, device)
    if problems := verify.wrong({name: errors}):
        raise SystemExit("\n".join(problems))
    steps = {who: verify.step(layer, op, device) for who, op in ops.items()}
    # The eager loop lets the GPU idle and cool, which would favour whichever ran after it.
    eager = {who: step for who, step in steps.items() if who.endswith("eager")}
    others = {who: step for who, step in steps.items() if who not in eager}
    times = measure.wall_ms(others, device, repeats=10, rounds=5) | measure.wall_ms(eager, device, repeats=1, rounds=3)
    return [
        f"| {name} | {who} | {ms:.2f} | {ms / times['ours']:.2f}x | {layer.operations() / ms / 1e9:.0f} "
        f"| {measure.extra_gib(steps[who], device) * 1024:.0f} | {errors[who]:.2f} |"
        for who, ms in times.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--seed", type=int, default=1)
    options, device = parser.parse_args(), measure.find_gpu()
    card = torch.get_device_module(device).get_device_name()
    print(f"{card}, torch {torch.__version__}, transformers {transformers.__version__}, {options.tokens} tokens\n")
    print("| Layer | Whose | ms | Time over ours | TFLOP/s | Peak MiB | Share of allowed error |")
    print("|---|---|---|---|---|---|---|")
    for name, shape in SHAPES.items():
        print(*table_rows(name, Layer(*shape, options.tokens, options.seed), device), sep="\n", flush=True)


if __name__ == "__main__":
    main()
