"""What `xpu-core doctor --ops` runs: each op against its formula, an op on a side stream, and a patched model."""

import functools
import importlib.util
from collections.abc import Callable

import torch
from torch import Tensor

import xpu_core_kernels
from xpu_core import SelfTest, Unavailable
from xpu_core_kernels._lib.public import FORMULAS

#: The kernels depend on these and not on the rows, so those that are timed are those that were compared.
_WIDTH, _CLASSES, _HEAD, _EXPERTS = 2560, 32000, 128, 8
_DELAYS = 8


def self_tests() -> dict[str, SelfTest | Unavailable]:
    tests: dict[str, SelfTest | Unavailable] = {"patched model": _patched_model()}
    for op, formula in sorted(FORMULAS.items()):
        tests[op] = SelfTest(getattr(xpu_core_kernels, op), formula, functools.partial(_arguments, op), timed=True)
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
