"""What `xpu-core doctor --ops` runs: each op against its formula, an op on a side stream, and a patched model."""

import functools
import importlib.util
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import xpu_core_kernels
from xpu_core import SelfTest, Unavailable
from xpu_core_kernels._lib.public import FORMULAS
from xpu_core_kernels._ops.attention.append import append_formula, append_to_cache
from xpu_core_kernels._ops.linears.few_rows import (
    Norm,
    Projection,
    project,
    project_formula,
    project_gated,
    project_gated_formula,
)
from xpu_core_kernels._ops.linears.lora import Adapter

#: The kernels depend on these and not on the rows, so those that are timed are those that were compared.
_WIDTH, _CLASSES, _HEAD, _EXPERTS = 2560, 32000, 128, 8
_DELAYS = 8


def self_tests() -> dict[str, SelfTest | Unavailable]:
    tests: dict[str, SelfTest | Unavailable] = {"patched model": _patched_model()}
    for op, formula in sorted(FORMULAS.items()):
        ours = getattr(xpu_core_kernels, op)
        if op == "linear_4bit":
            ours, formula = functools.partial(_in_4_bits, ours), functools.partial(_in_4_bits, formula)
        tests[op] = SelfTest(ours, formula, functools.partial(_arguments, op), timed=True)
    for name, rows in (("decoding one row", 1), ("decoding a batch", 5)):
        ours = functools.partial(_decode, project, project_gated, append_to_cache)
        formula = functools.partial(_decode, project_formula, project_gated_formula, append_formula)
        tests[name] = SelfTest(ours, formula, functools.partial(_decoder_layer, rows))
    tests["moe for a few tokens"] = SelfTest(xpu_core_kernels.moe, FORMULAS["moe"], _few_tokens)
    tests["stream"] = SelfTest(_on_a_side_stream, FORMULAS["rms_norm"], functools.partial(_arguments, "rms_norm"))
    return tests


def _patched_model() -> SelfTest | Unavailable:
    if not importlib.util.find_spec("transformers"):
        return Unavailable("patched model", "Transformers is not installed", "Run: pip install transformers")
    from xpu_core_kernels._hf.self_test import TINY_LLAMA

    return TINY_LLAMA


def _random(*shape: int, scale: float = 1.0, mean: float = 0.0) -> Tensor:
    return torch.randn(shape).mul_(scale).add_(mean).requires_grad_()


def _matrices(count: int, vectors: int, large: bool) -> list[Tensor]:
    rows = 8192 if large else 37
    return [*(_random(rows, _WIDTH) for _ in range(count)), *(_random(_WIDTH, mean=1.0) for _ in range(vectors))]


def _labels(rows: int) -> Tensor:
    return torch.randint(_CLASSES, (rows,)).masked_fill(torch.arange(rows) % 5 == 4, -100)


def _logits(large: bool) -> list[Tensor]:
    rows = 2048 if large else 19
    return [_random(rows, _CLASSES), _labels(rows)]


def _head(large: bool) -> list[Tensor]:
    rows, hidden = (1024, 1024) if large else (19, 32)
    return [_random(rows, hidden), _random(_CLASSES, hidden, scale=hidden**-0.5), _labels(rows)]


def _two_heads(large: bool) -> list[Tensor]:
    return [*_head(large)[:2], *(teacher.detach() for teacher in _head(large)[:2])]


def _rotated(large: bool) -> list[Tensor]:
    length = 2048 if large else 19
    q, k = (_random(2, length, heads, _HEAD).transpose(1, 2) for heads in (32, 8))
    angles = torch.randn(1, length, _HEAD // 2).repeat(1, 1, 2)
    return [q, k, angles.cos(), angles.sin()]


def _mixture(large: bool) -> list[Tensor]:
    """The last expert gets no token."""
    tokens, hidden, inner = (4096, 1024, 512) if large else (300, 128, 64)
    gate_up = _random(_EXPERTS, 2 * inner, hidden, scale=hidden**-0.5)
    down = _random(_EXPERTS, hidden, inner, scale=inner**-0.5)
    experts = torch.rand(tokens, _EXPERTS - 1).topk(2).indices
    return [_random(tokens, hidden), gate_up, down, experts, _random(tokens, 2, scale=0.25, mean=0.5)]


def _few_tokens(large: bool) -> list[Tensor]:
    x, gate_up, down, experts, weights = (each.detach() for each in _mixture(large))
    return [x[:3], gate_up, down, experts[:3], weights[:3]]


def _cache(large: bool) -> list[Tensor]:
    batch, capacity = (16, 4096) if large else (2, 300)
    keys, values = torch.randn(2, batch, 8, capacity, _HEAD)
    return [torch.randn(batch, 32, 1, _HEAD), keys, values, capacity - 7 * torch.arange(1, batch + 1)]


def _packed(large: bool) -> list[Tensor]:
    """One row, and random bytes for a weight and for its scales."""
    outputs = 8192 if large else 70
    weight, scales = (torch.randint(256, (outputs, _WIDTH // each), dtype=torch.uint8) for each in (2, 64))
    return [_random(1, _WIDTH), weight, scales]


@functools.cache
def _quantization_tables(device: torch.device, blocks: int) -> tuple[Tensor, SimpleNamespace, Tensor]:
    """The table, the nested state and the offset of a QuantState, so that the test needs no bitsandbytes."""
    table, nested_table = (torch.linspace(-1, 1, size).pow(3).to(device) for size in (16, 256))
    scales = torch.linspace(0.01, 0.02, -(-blocks // 256)).to(device)
    return table, SimpleNamespace(code=nested_table, absmax=scales, blocksize=256), torch.tensor(0.03, device=device)


def _in_4_bits(linear: Callable[..., Tensor], x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
    table, nested, offset = _quantization_tables(x.device, scales.numel())
    state = SimpleNamespace(quant_type="nf4", shape=(len(packed), _WIDTH), blocksize=64, code=table, absmax=scales)
    state.nested, state.state2, state.offset = True, nested, offset
    return linear(x, packed, state)


def _decoder_layer(rows: int, large: bool) -> list[Tensor]:
    weights, down = torch.randn(2, _HEAD, _WIDTH) * _WIDTH**-0.5, torch.randn(8, _WIDTH) * _WIDTH**-0.5
    heads, keys, angles = torch.randn(rows, 2, 1, _HEAD), torch.randn(rows, 2, 9, _HEAD), torch.randn(rows, 1, _HEAD)
    layers = [torch.randn(rows, _WIDTH), torch.randn(_WIDTH), weights, down, torch.randn(_HEAD, 8)]
    return [*layers, heads, keys, angles, 3 * torch.arange(1, rows + 1)]


def _decode(linear: Any, gated: Any, append: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
    """The fused ops of a decoding step, or their formulas, each on inputs of its own."""
    x, scale, weights, down, up, heads, cache, table, position = tensors
    layers = Projection(weights[0], adapter=Adapter(down, up, 0.5, 0.0)), Projection(weights[1], scale[:_HEAD])
    norm, head_norm, keys, values = Norm(scale, 1e-6), Norm(scale[:_HEAD], 1e-6), cache.clone(), cache.clone()
    q = append(heads, heads, heads, keys, values, position, cos=table, sin=table.flip(2), q_norm=head_norm)
    return *linear(x, layers, norm=norm), gated(x, *layers, norm=norm), q, keys, values


_ARGUMENTS: dict[str, Callable[[bool], list[Tensor]]] = {
    **dict.fromkeys(("softmax", "relu_squared"), functools.partial(_matrices, 1, 0)),
    **dict.fromkeys(("swiglu", "geglu"), functools.partial(_matrices, 2, 0)),
    **dict.fromkeys(("fused_add_rms_norm", "gated_rms_norm"), functools.partial(_matrices, 2, 1)),
    **dict.fromkeys(("linear_cross_entropy", "linear_logprobs"), _head),
    **dict.fromkeys(("linear_kl_div", "linear_jsd"), _two_heads),
    "rms_norm": functools.partial(_matrices, 1, 1),
    "layer_norm": functools.partial(_matrices, 1, 2),
    "cross_entropy": _logits,
    "rope": _rotated,
    "moe": _mixture,
    "attention": _cache,
    "linear_4bit": _packed,
}


def _arguments(op: str, large: bool) -> list[Tensor]:
    return _ARGUMENTS[op](large)


def _on_a_side_stream(x: Tensor, weight: Tensor) -> Tensor:
    """The input is written behind slow work, so a launch on any other stream reads zeros."""
    device = torch.get_device_module(x.device)
    late, slow = torch.zeros_like(x).requires_grad_(), x.new_zeros((1, 1) if x.is_cpu else (4096, 4096))
    xpu_core_kernels.rms_norm(late, weight)  # a build would outlast the slow work
    late, stream = late.detach(), device.Stream()
    device.synchronize()
    with device.stream(stream):
        for _ in range(_DELAYS):
            slow = slow @ slow
        result = xpu_core_kernels.rms_norm(late.add_(x), weight).clone()
    device.synchronize()
    return result
