"""Each token's log-probability, entropy and most likely class, from hidden states and a head."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from xpu_core_kernels._lib.public import formula_of, public
from xpu_core_kernels._lib.sharding import CLASSES, Shards, has_dtensor
from xpu_core_kernels._ops.losses.distributions.kernels import FLOOR
from xpu_core_kernels._ops.losses.distributions.operator import checked_model, score
from xpu_core_kernels._ops.losses.head import Head
from xpu_core_kernels._ops.losses.options import LossOptions, checked_labels


@public
class Logprobs(NamedTuple):
    """Each has the shape of the target. An ignored entry has zeros, and the class -1."""

    logprobs: Tensor
    entropy: Tensor
    predicted: Tensor


@public
def linear_logprobs(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> Logprobs:
    """What `softmax(linear(x, weight, bias) / temperature)` says of each token, without holding all the logits.

    Args:
        x: (..., hidden).
        weight: (classes, hidden).
        target: Class indices, in the shape of `x` without its last dimension.
        bias: (classes,).
        temperature: Divides the logits, after any cap.
        softcap: First replaces the logits by `softcap * tanh(logits / softcap)`.
        ignore_index: The target of entries that get zeros, the class -1, and no gradient.

    Returns:
        The target's log-probability and the entropy, both float32 and differentiable, and the first most likely class.
    """
    op = "linear_logprobs"
    shards = None
    if has_dtensor(x, weight, bias, target):
        shards = Shards(op, (weight, CLASSES + "."), (bias, CLASSES), (x, "."), (target, ""))
        weight, bias, x, target = shards.local
    model = checked_model(op, Head(x, weight, bias), temperature, softcap)
    labels = checked_labels(op, target, x.shape[:-1], weight.shape[0], LossOptions(ignore_index=ignore_index), x)
    scores = score(model, labels.target, ignore_index, vocabulary=shards.vocabulary if shards else None)
    results = [each.view(target.shape) for each in (scores.value, scores.entropy, scores.predicted)]
    return Logprobs(*[shards.join(each, "") if shards else each for each in results])


def log_distribution(logits: Tensor, temperature: float, softcap: float | None) -> Tensor:
    """The formulas' log-softmax, computed in at least float32."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    return torch.log_softmax(logits / temperature, -1)


@formula_of("linear_logprobs")
def _linear_logprobs_formula(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> Logprobs:
    logits, ignored = functional.linear(x, weight, bias), target == ignore_index
    log_p = log_distribution(logits, temperature, softcap)
    picked = log_p.gather(-1, target.long().masked_fill(ignored, 0)[..., None])[..., 0]
    entropy = -(log_p.exp() * log_p.clamp(min=FLOOR.value)).sum(-1)
    predicted = logits.argmax(-1).masked_fill(ignored, -1)
    return Logprobs(picked.masked_fill(ignored, 0.0), entropy.masked_fill(ignored, 0.0), predicted)
