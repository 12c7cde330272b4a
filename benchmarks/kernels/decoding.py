"""Times one decoding step of a model, built from the fused ops and from PyTorch's, each replayed as a GPU graph.

The step runs from the embedded tokens to the logits, on random bfloat16 weights. Its floor reads each weight and each
cached token once, at the copy rate of the same run.
"""

import argparse
import functools
from typing import Any, NamedTuple

import bitsandbytes
import measure
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from xpu_core_kernels import attention, moe
from xpu_core_kernels._ops.attention.append import append_formula, append_to_cache
from xpu_core_kernels._ops.linears.few_rows import Norm, Projection, Weight4bit, project, project_gated
from xpu_core_kernels._ops.linears.lora import Adapter

HEAD, RANK, CHOICES = 128, 16, 8


class Model(NamedTuple):
    layers: int
    hidden: int
    inner: int
    heads: int
    cache_heads: int
    classes: int
    experts: int = 0


class Case(NamedTuple):
    model: str
    batch: int = 1
    tokens: int = 256
    nf4: bool = False
    lora: bool = False

    @property
    def name(self) -> str:
        return self.model + ", NF4" * self.nf4 + ", LoRA" * self.lora


MODELS = {
    "Llama 3B": Model(28, 3072, 8192, 24, 8, 128256),
    "Llama 8B": Model(32, 4096, 14336, 32, 8, 128256),
    "Qwen2.5 1.5B": Model(28, 1536, 8960, 12, 2, 151936),
    "Qwen3 0.6B": Model(28, 1024, 3072, 16, 8, 151936),
    "Qwen3-30B-A3B, 8 layers": Model(8, 2048, 768, 32, 4, 151936, 128),
}
CASES = [
    *(Case(model) for model in MODELS),
    *(Case("Llama 3B", batch, nf4=nf4) for nf4 in (False, True) for batch in (4, 16, 32)),
    *(Case(model, nf4=True) for model in ("Llama 3B", "Llama 8B")),
    *(Case("Llama 3B", batch, 8192) for batch in (1, 16)),
    *(Case("Llama 3B", nf4=nf4, lora=True) for nf4 in (False, True)),
    Case("Qwen3-30B-A3B, 8 layers", 16),
]


class Step:
    def __init__(self, case: Case, device: str) -> None:
        self._case, self._device, self._states = case, device, {}
        model = MODELS[case.model]
        self._layers = [self._layer(model) for _ in range(model.layers)]
        self._head = self._norm(model.hidden), Projection(self._random(model.classes, model.hidden, scale=0.02))
        self._x, self._angles = self._random(case.batch, model.hidden), self._random(case.batch, 1, HEAD)
        self._tables = {"cos": self._angles.cos(), "sin": self._angles.sin()}
        self._position = torch.tensor([case.tokens - 1], device=device)

    def _random(self, *shape: int, scale: float = 1.0, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.empty(shape, device=self._device, dtype=dtype).normal_(0.0, scale)

    def _norm(self, width: int) -> Norm:
        return Norm(1 + self._random(width, scale=0.1), 1e-5)

    def _projection(self, outputs: int, inputs: int) -> Projection:
        weight, adapter = self._random(outputs, inputs, scale=inputs**-0.5), None
        if self._case.nf4:
            packed, state = bitsandbytes.functional.quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
            weight = Weight4bit.of(packed, state)
            self._states[id(weight)] = packed, state
        if self._case.lora:
            down, up = (
                self._random(*shape, scale=0.02, dtype=torch.float32) for shape in ((RANK, inputs), (outputs, RANK))
            )
            adapter = Adapter(down, up, 2.0, 0.0)
        return Projection(weight, None, adapter)

    def _layer(self, model: Model) -> dict[str, Any]:
        batch, hidden, inner = self._case.batch, model.hidden, model.inner
        layer = {
            "norms": (self._norm(hidden), self._norm(hidden)),
            "qkv": [self._projection(heads * HEAD, hidden) for heads in (model.heads, *[model.cache_heads] * 2)],
            "cache": self._random(2, batch, model.cache_heads, self._case.tokens, HEAD).unbind(),
            "out": self._projection(hidden, model.heads * HEAD),
        }
        if not model.experts:
            return layer | {
                "mlp": [self._projection(*shape) for shape in ((inner, hidden), (inner, hidden), (hidden, inner))]
            }
        shapes = (2 * inner, hidden), (hidden, inner)
        weights, chosen = self._random(batch, model.experts).softmax(1).topk(CHOICES)
        return layer | {
            "experts": [self._random(model.experts, *shape, scale=0.02) for shape in shapes],
            "choices": (chosen, weights),
        }

    def floor_bytes(self) -> int:
        total = self._head[1].weight.nbytes
        for layer in self._layers:
            total += sum(each.nbytes for each in tree_leaves(layer | {"experts": None}) if torch.is_tensor(each))
            if "experts" in layer:
                total += len(layer["choices"][0].unique()) * sum(each[0].nbytes for each in layer["experts"])
        return total

    def ours(self) -> Tensor:
        x, batch = self._x, self._case.batch
        for layer in self._layers:
            first, second = layer["norms"]
            heads = (each.view(batch, -1, 1, HEAD) for each in project(x, layer["qkv"], norm=first))
            q = append_to_cache(*heads, *layer["cache"], self._position, **self._tables)
            (x,) = project(attention(q, *layer["cache"], self._position).view(batch, -1), [layer["out"]], residual=x)
            if "mlp" in layer:
                gate, up, down = layer["mlp"]
                (x,) = project(project_gated(x, gate, up, norm=second), [down], residual=x)
            else:
                x = x + moe(second.apply(x), *layer["experts"], *layer["choices"])
        norm, head = self._head
        return project(x, [head], norm=norm)[0]

    def pytorch(self) -> Tensor:
        """With bitsandbytes' own product for NF4. Its attention is given the exact length, and so needs no mask."""
        x, batch = self._x, self._case.batch
        for layer in self._layers:
            first, second = layer["norms"]
            normed = _rms_norm(x, first)
            heads = (self._linear(normed, each).view(batch, -1, 1, HEAD) for each in layer["qkv"])
            q = append_formula(*heads, *layer["cache"], self._position, **self._tables)
            attended = functional.scaled_dot_product_attention(q, *layer["cache"], enable_gqa=True)
            x = x + self._linear(attended.reshape(batch, -1), layer["out"])
            normed = _rms_norm(x, second)
            if "mlp" in layer:
                gate, up, down = layer["mlp"]
                x = x + self._linear(functional.silu(self._linear(normed, gate)) * self._linear(normed, up), down)
            else:
                (gate_up, down), (chosen, weights) = layer["experts"], layer["choices"]
                gates, ups = (gate_up[chosen] @ normed[:, None, :, None]).chunk(2, 2)
                x = x + ((down[chosen] @ (functional.silu(gates) * ups))[..., 0] * weights[..., None]).sum(1)
        norm, head = self._head
        return self._linear(_rms_norm(x, norm), head)

    def _linear(self, x: Tensor, projection: Projection) -> Tensor:
        weight, _, adapter = projection
        y = (
            bitsandbytes.matmul_4bit(x, *self._states[id(weight)])
            if isinstance(weight, Weight4bit)
            else functional.linear(x, weight)
        )
        if adapter is None:
            return y
        return (y + adapter.scale * functional.linear(functional.linear(x.float(), adapter.down), adapter.up)).to(
            y.dtype
        )


def _rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return torch.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)


def _captured(step: measure.Step, device: str) -> measure.Step:
    gpu = torch.get_device_module(device)
    graph = gpu.CUDAGraph() if device == "cuda" else gpu.XPUGraph()
    with gpu.graph(graph):
        step()
    return graph.replay


def row(case: Case, device: str, bytes_per_ms: float) -> str:
    step = Step(case, device)
    ours, theirs = step.ours().float(), step.pytorch().float()
    difference = ((ours - theirs).norm() / theirs.norm()).item()
    graphs = {name: _captured(getattr(step, name), device) for name in ("ours", "pytorch")}
    ms = measure.wall_ms(graphs, device, repeats=5, rounds=5)
    share = step.floor_bytes() / bytes_per_ms / ms["ours"]
    cells = (
        case.name,
        case.batch,
        case.tokens,
        f"{ms['ours']:.2f}",
        f"{share:.0%}",
        f"{ms['pytorch'] / ms['ours']:.2f}x",
    )
    return f"| {' | '.join(map(str, cells))} | {difference:.3f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS, help="those that fit your GPU")
    args, device = parser.parse_args(), measure.find_gpu()
    measured = functools.partial(row, device=device, bytes_per_ms=measure.copy_rate(device))
    print("| Model | Batch | Cached tokens | ms | Floor / time | PyTorch's time / ours | Difference of the logits |")
    print("|---" * 7 + "|")
    for case in CASES:
        if case.model in args.models:
            print(measured(case), flush=True)


if __name__ == "__main__":
    main()
