"""The one operator behind `linear_logprobs`, `linear_kl_div` and `linear_jsd`, and the checks of its arguments."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from xpu_core_kernels._lib import bundles
from xpu_core_kernels._lib.checks import positive
from xpu_core_kernels._lib.operator import define, only_wanted
from xpu_core_kernels._lib.sharding import Vocabulary
from xpu_core_kernels._ops.losses import chunks
from xpu_core_kernels._ops.losses.chunks import Stash, StashPlan
from xpu_core_kernels._ops.losses.distributions import launch, passes
from xpu_core_kernels._ops.losses.distributions.launch import Objective, Rows, Softmax
from xpu_core_kernels._ops.losses.distributions.passes import Incoming
from xpu_core_kernels._ops.losses.head import Head, checked_head


class Model(NamedTuple):
    """A head, and how its logits become a distribution."""

    head: Head
    softmax: Softmax


class Scores(NamedTuple):
    """One entry for each token. An ignored one has zeros, and the class -1."""

    value: Tensor
    """The target's log-probability, or the divergence from the teacher."""
    entropy: Tensor
    predicted: Tensor
    summary: Tensor


def checked_model(
    op: str, head: Head, temperature: float, softcap: float | None, prefix: str = "", first: Tensor | None = None
) -> Model:
    """Check one head's arguments, whose names start with `prefix`, and flatten its hidden states."""
    head = checked_head(op, head, prefix, first)
    cap = 0.0 if softcap is None else positive(op, f"{prefix}softcap", softcap)
    return Model(head, Softmax(1.0 / positive(op, "temperature", temperature), cap))


def score(
    student: Model,
    target: Tensor,
    ignore_index: int,
    teacher: Model | None = None,
    beta: float = 0.0,
    *,
    moments: bool = False,
    low_memory: bool = False,
    vocabulary: Vocabulary | None = None,
) -> Scores:
    """Score each token, given a vector of int64 targets. With `moments`, all of the summary is filled in."""
    x, weight, bias = student.head
    has_slopes = torch.is_grad_enabled() and x.dtype != torch.float16
    for_x, for_weight = has_slopes and x.requires_grad, has_slopes and weight.requires_grad
    first_class, classes, group = vocabulary or (0, weight.shape[0], "")
    teacher_head, teacher_softmax = (None, None) if teacher is None else (_detached(teacher.head), teacher.softmax)
    objective = Objective(classes, ignore_index, student.softmax, teacher_softmax, beta, first_class, group)
    plan = _Plan(moments, for_x, chunks.plan_stash(student.head, for_weight, low_memory))
    value, entropy, predicted, summary, *_ = _operator(
        x, weight, bias, teacher_head, target.contiguous(), objective, plan
    )
    return Scores(value, entropy, predicted, summary)


def _detached(head: Head) -> Head:
    return Head(head.x.detach(), head.weight.detach(), None if head.bias is None else head.bias.detach())


class _Plan(NamedTuple):
    """What the forward pass computes besides its results."""

    moments: bool
    x_slopes: bool
    stash: StashPlan


_Outputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]
"""Value, entropy and predicted class, then the three matrices of `Rows`, the slopes of x, and the two of `Stash`."""


def _new_state(
    x: Tensor, weight: Tensor, teacher: Head | None, target: Tensor, plan: _Plan
) -> tuple[Rows, Tensor, Stash]:
    """Room for what the backward pass needs."""
    widths = (launch.FIELDS, 0, 0) if teacher is None else (launch.FIELDS, launch.FIELDS, 2)
    rows = Rows(target, *(x.new_empty((x.shape[0], width), dtype=torch.float32) for width in widths))
    return rows, x.new_empty(x.shape if plan.x_slopes else 0), chunks.new_stash(x, weight, plan.stash)


def _allocate(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    teacher: Head | None,
    target: Tensor,
    objective: Objective,
    plan: _Plan,
) -> _Outputs:
    rows, x_slopes, stash = _new_state(x, weight, teacher, target, plan)
    value, entropy, predicted = (
        x.new_empty(x.shape[0], dtype=each) for each in (torch.float32, torch.float32, torch.int64)
    )
    return value, entropy, predicted, rows.summary, rows.teacher_summary, rows.terms, x_slopes, *stash


def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    teacher: Head | None,
    target: Tensor,
    objective: Objective,
    plan: _Plan,
) -> _Outputs:
    rows, x_slopes, stash = _new_state(x, weight, teacher, target, plan)
    passes.forward(Head(x, weight, bias), teacher, rows, objective, plan.moments, x_slopes, stash)
    value, entropy = passes.results(rows, objective)
    predicted = (
        rows.summary.view(torch.int32)[:, launch.PREDICTED].long().masked_fill_(target == objective.ignore_index, -1)
    )
    return value, entropy, predicted, rows.summary, rows.teacher_summary, rows.terms, x_slopes, *stash


def _allocate_gradients(
    incoming: Incoming,
    student: Head,
    teacher: Head | None,
    rows: Rows,
    objective: Objective,
    x_slopes: Tensor,
    stash: Stash,
    wanted: list[bool],
) -> tuple[Tensor, ...]:
    return chunks.empty_gradients(student.x, student.weight, wanted)


def _save(
    ctx: Any,
    output: _Outputs,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    teacher: Head | None,
    target: Tensor,
    objective: Objective,
    plan: _Plan,
) -> None:
    _, _, predicted, *known, x_slopes, borrowed, kept = output
    ctx.mark_non_differentiable(predicted, *known, x_slopes, borrowed, kept)
    ctx.set_materialize_grads(False)
    bundles.save(ctx, Head(x, weight, bias), teacher, Rows(target, *known), objective, x_slopes, kept)
    chunks.hold_borrowed(ctx, borrowed, plan.stash)


def _backward(ctx: Any, dvalue: Tensor | None, dentropy: Tensor | None, *unused: None) -> tuple[Tensor | None, ...]:
    student, teacher, rows, objective, x_slopes, kept = bundles.saved(ctx)
    incoming = Incoming(rows.summary.new_zeros(rows.summary.shape[0]) if dvalue is None else dvalue, dentropy)
    stash, borrows = chunks.take_stash(ctx, kept, *incoming)
    gradients, wanted = passes.backward if borrows else _gradients_op, list(ctx.needs_input_grad[: len(student)])
    return only_wanted(ctx, gradients(incoming, student, teacher, rows, objective, x_slopes, stash, wanted))


_gradients_op = define("linear_distribution_backward", passes.backward, _allocate_gradients)
_operator = define("linear_distribution", _forward, _allocate, _save, _backward)
