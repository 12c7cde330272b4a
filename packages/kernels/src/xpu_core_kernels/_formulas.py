"""What each op computes, in plain PyTorch: the reference of the tests and the baseline of the benchmarks."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float = 1e-6, offset: float = 0.0, casting_mode: str = "llama"
) -> Tensor:
    wide = x if casting_mode == "none" else x.to(torch.promote_types(x.dtype, torch.float32))
    normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
    if casting_mode == "llama":
        normed = normed.to(x.dtype)
    if weight is not None:
        scale = weight.to(wide.dtype) if casting_mode == "gemma" else weight
        normed = normed * (offset + scale if offset else scale)
    return normed.to(x.dtype) if casting_mode == "gemma" else normed


def fused_add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    offset: float = 0.0,
    casting_mode: str = "llama",
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight, eps, offset, casting_mode), total


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], weight, bias, eps)


def geglu(a: Tensor, b: Tensor) -> Tensor:
    return functional.gelu(a, approximate="tanh") * b


def swiglu(a: Tensor, b: Tensor) -> Tensor:
    return functional.silu(a) * b


def softmax(x: Tensor) -> Tensor:
    return torch.softmax(x, -1)


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    def rotate(x: Tensor) -> Tensor:
        half = x.shape[-1] // 2
        return x * cos[:, None] + torch.cat((-x[..., half:], x[..., :half]), -1) * sin[:, None]

    return rotate(q), rotate(k)


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    loss = functional.cross_entropy(
        logits, target, weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
    )
    if not z_loss:
        return loss
    lse = torch.logsumexp(logits, min(1, logits.dim() - 1))
    counted = torch.ones_like(lse, dtype=torch.bool) if target.is_floating_point() else target != ignore_index
    penalty = z_loss * lse.square() * counted
    if reduction == "none":
        return loss + penalty
    return loss + penalty.sum() / (counted.sum() if reduction == "mean" else 1)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    class_weight: Tensor | None = None,
    **options: Any,
) -> Tensor:
    logits = functional.linear(x, weight, bias).reshape(-1, weight.shape[0])
    loss = cross_entropy(logits, target.reshape(-1), weight=class_weight, **options)
    return loss.reshape(target.shape) if loss.dim() else loss
