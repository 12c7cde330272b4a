"""Divergences between a student's and a teacher's distributions, from their hidden states and heads."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from xpu_core_kernels._lib.checks import number
from xpu_core_kernels._lib.errors import InputError
from xpu_core_kernels._lib.public import formula_of, public
from xpu_core_kernels._lib.sharding import CLASSES, Shards, has_dtensor
from xpu_core_kernels._ops.losses.distributions.kernels import FLOOR
from xpu_core_kernels._ops.losses.distributions.logprobs import log_distribution
from xpu_core_kernels._ops.losses.distributions.operator import checked_model, score
from xpu_core_kernels._ops.losses.head import Head
from xpu_core_kernels._ops.losses.options import LossOptions, Reduction, checked_labels


@public
def linear_kl_div(
    x: Tensor,
    weight: Tensor,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    *,
    target: Tensor | None = None,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Tensor:
    """KL(teacher || student) of each token, in float32, without holding all the logits. The teacher gets no gradient.

    Args:
        x: The student's hidden states, (..., hidden).
        weight: (classes, hidden).
        teacher_x: (..., teacher's hidden).
        teacher_weight: (classes, teacher's hidden).
        target: Integers, in the shape of `x` without its last dimension. They only mark the tokens to ignore.
        bias: (classes,).
        teacher_bias: (classes,).
        temperature: Divides both heads' logits, after any cap. The loss is not multiplied by its square.
        softcap: First replaces the student's logits by `softcap * tanh(logits / softcap)`.
        teacher_softcap: The same for the teacher's.
        ignore_index: The target of tokens that count for nothing.
        reduction: "mean" over the tokens that are not ignored, "sum" or "none".
    """
    heads, options = (Head(x, weight, bias), Head(teacher_x, teacher_weight, teacher_bias)), (ignore_index, reduction)
    return _divergence("linear_kl_div", *heads, target, 0.0, temperature, softcap, teacher_softcap, *options)


@public
def linear_jsd(
    x: Tensor,
    weight: Tensor,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    *,
    beta: float = 0.5,
    target: Tensor | None = None,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Tensor:
    """`beta * KL(teacher || m) + (1 - beta) * KL(student || m)`, where `m = beta * teacher + (1 - beta) * student`.

    As is the custom in distillation, a `beta` of 0 gives KL(teacher || student), and 1 gives KL(student || teacher).
    The other arguments are those of `linear_kl_div`.
    """
    beta = number("linear_jsd", "beta", beta)
    if not 0.0 <= beta <= 1.0:
        raise InputError(f"linear_jsd: beta is {beta}; pass a value from 0 to 1.")
    heads, options = (Head(x, weight, bias), Head(teacher_x, teacher_weight, teacher_bias)), (ignore_index, reduction)
    return _divergence("linear_jsd", *heads, target, beta, temperature, softcap, teacher_softcap, *options)


def _divergence(
    op: str,
    head: Head,
    teacher_head: Head,
    target: Tensor | None,
    beta: float,
    temperature: float,
    softcap: float | None,
    teacher_softcap: float | None,
    ignore_index: int,
    reduction: Reduction,
) -> Tensor:
    shards = None
    if has_dtensor(*head, *teacher_head, target):
        layers: list[tuple[Any, str]] = [(each.weight, CLASSES + ".") for each in (head, teacher_head)]
        layers += [(each.bias, CLASSES) for each in (head, teacher_head)]
        shards = Shards(op, *layers, (head.x, "."), (teacher_head.x, "."), (target, ""))
        weight, teacher_weight, bias, teacher_bias, x, teacher_x, target = shards.local
        head, teacher_head = Head(x, weight, bias), Head(teacher_x, teacher_weight, teacher_bias)
    student = checked_model(op, head, temperature, softcap)
    teacher = checked_model(op, teacher_head, temperature, teacher_softcap, "teacher_", head.x)
    shape, classes = head.x.shape[:-1], head.weight.shape[0]
    if teacher_head.x.shape[:-1] != shape or teacher_head.weight.shape[0] != classes:
        raise InputError(
            f"{op}: the student's logits have shape {(*shape, classes)} and the teacher's "
            f"{(*teacher_head.x.shape[:-1], teacher_head.weight.shape[0])}; pass the same tokens and vocabulary."
        )
    if target is None:
        target, ignore_index = head.x.new_zeros(shape, dtype=torch.int64), -100
    labels = checked_labels(op, target, shape, classes, LossOptions(None, ignore_index, reduction), head.x)
    vocabulary = shards.vocabulary if shards else None
    value = score(student, labels.target, ignore_index, teacher, beta, vocabulary=vocabulary).value
    if reduction == "none":
        return shards.join(value.view(shape), "") if shards else value.view(shape)
    total, counted = _sum(value), target != ignore_index
    if reduction == "sum":
        return shards.total(total) if shards else total
    return shards.mean(total, counted, total.dtype) if shards else total / counted.sum()


def _sum(values: Tensor) -> Tensor:
    """The sum with one rounding, without float64, which some GPUs lack. Its leading digits are added up exactly."""
    grid = 2 * values.detach().abs().sum()
    leading = ((values.detach() + grid) - grid).nan_to_num(0.0, 0.0, 0.0)
    return leading.sum() + (values - leading).sum()


@formula_of("linear_jsd")
def _linear_jsd_formula(
    x: Tensor,
    weight: Tensor,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    *,
    beta: float = 0.5,
    target: Tensor | None = None,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    teacher_logits = functional.linear(teacher_x, teacher_weight, teacher_bias).detach()
    log_p = log_distribution(functional.linear(x, weight, bias), temperature, softcap).clamp(min=FLOOR.value)
    log_q = log_distribution(teacher_logits, temperature, teacher_softcap).clamp(min=FLOOR.value)

    def from_mixture(log_a: Tensor, log_b: Tensor, share: float) -> Tensor:
        """`share * KL(a || m)`, where `m` has that share of `a`. The ratio m / a keeps its digits near 1."""
        log_ratio = torch.logaddexp(log_b - log_a + math.log1p(-share), log_a.new_full((), math.log(share)))
        return -share * (log_a.exp() * log_ratio).sum(-1)

    if 0.0 < beta < 1.0:
        value = from_mixture(log_q, log_p, beta) + from_mixture(log_p, log_q, 1.0 - beta)
    else:
        log_a, log_b = (log_p, log_q) if beta else (log_q, log_p)
        value = (log_a.exp() * (log_a - log_b)).sum(-1)
    counted = torch.ones_like(value, dtype=torch.bool) if target is None else target != ignore_index
    value = value.where(counted, 0.0)
    if reduction == "none":
        return value
    return value.sum() / counted.sum() if reduction == "mean" else value.sum()


@formula_of("linear_kl_div")
def _linear_kl_div_formula(*args: Tensor, **options: Any) -> Tensor:
    return _linear_jsd_formula(*args, beta=0.0, **options)
