"""The forward and the backward pass, neither of which holds all the logits.

A token's value depends on its own logits alone, so its gradient is the incoming one, a number, times a "slope" that the
forward pass can compute. That pass goes through the tokens, a few whole rows at a time, and multiplies their slopes by
the weight. A frozen head then needs two matrix products in all, and keeps no logits.

The weight's gradient needs the incoming one first, so the backward pass goes through the classes, as that of
`linear_cross_entropy` does. Slopes wait for it where that op's logits do, and the rest are computed again. So is
everything if the entropy has a gradient, or in float16, where only the scaled gradient is safe from underflow.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from xpu_core_kernels._ops.losses.distributions import launch
from xpu_core_kernels._ops.losses.distributions.launch import Objective, Rows, Softmax
from xpu_core_kernels._ops.losses.linear_cross_entropy import CHUNK_CLASSES, _accumulate, _chunks, _project

WORKSPACE = 80 * 2**20
"""The logits of one head that are in the making at a time. A large head may have up to a quarter of its own size."""
STEP = 256
"""Rows and classes are taken in multiples of this."""


class Head(NamedTuple):
    """Hidden states, and the layer that gives their logits."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None

    def cast(self) -> "Head":
        """In the dtype of `x`. Each pass makes its own copy under autocast, so that none is kept in between."""
        x, weight, bias = self
        return Head(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


class Slopes(NamedTuple):
    """What the forward pass leaves for the backward pass. Each may be empty."""

    of_x: Tensor
    borrowed: Tensor
    kept: Tensor


def _class_step(height: int) -> int:
    return min(max(WORKSPACE // max(height, 1) // STEP, 1) * STEP, CHUNK_CLASSES)


def forward(
    student: Head, teacher: Head | None, rows: Rows, objective: Objective, moments: bool, slopes: Slopes
) -> None:
    """Fill `rows` and `slopes`."""
    student, teacher = student.cast(), teacher and teacher.cast()
    (height, hidden), classes = student.x.shape, len(student.weight)
    # Ranks that share the classes must take the same steps, though the last may have fewer of them.
    step = max(WORKSPACE // objective.classes, hidden // 4, STEP) // STEP * STEP
    workspace = launch.new_logits(student.x, min(step, height), classes)
    teacher_workspace = teacher and launch.new_logits(teacher.x, min(step, height), classes)
    chunks = _chunks(student.x, classes, _class_step(height), slopes.borrowed, slopes.kept)
    places = [(chunk, place) for chunk, place in chunks if place is not None]
    # Whole chunks may leave a gap at the end, and an operator's outputs have to repeat.
    slopes.kept[max(len(slopes.kept) - height * _class_step(height), 0) :].zero_()
    ones = rows.summary.new_ones(len(workspace))

    def summarise(head: Head, softmax: Softmax, tokens: slice, room: Tensor, out: Tensor) -> Tensor:
        x = head.x[tokens]
        logits = _project(x, head.weight, head.bias, slice(None), room[: len(x)])
        launch.scan(logits, rows.target[tokens], objective, softmax, moments, out)
        return logits

    for first in range(0, height, step):
        tokens, teacher_logits = slice(first, first + step), None
        part = rows.part(tokens)
        logits = summarise(student, objective.student, tokens, workspace, part.summary)
        if teacher and objective.teacher and teacher_workspace is not None:
            teacher_logits = summarise(teacher, objective.teacher, tokens, teacher_workspace, part.teacher_summary)
            launch.compare(logits, teacher_logits, part, objective)
        if slopes.of_x.numel() or places:
            launch.gradient(logits, teacher_logits, part, objective, 0, ones)
        if slopes.of_x.numel():
            torch.mm(logits, student.weight, out=slopes.of_x[tokens])
        for chunk, place in places:
            place[tokens] = logits[:, chunk]


def results(rows: Rows, objective: Objective) -> tuple[Tensor, Tensor]:
    """Each token's value and entropy."""
    target, summary = rows.target, rows.summary.unbind(1)
    log_total = summary[launch.TOTAL].log()
    if objective.teacher is None:
        value = (summary[launch.PICKED] - summary[launch.PEAK]) * objective.student.sharpness - log_total
        value.masked_fill_(target != target.clamp(0, objective.classes - 1), math.nan)
    else:
        of_student, of_teacher = objective.weights
        value = of_student * rows.terms[:, 0] + of_teacher * rows.terms[:, 1]
    entropy = log_total - summary[launch.MOMENT] / summary[launch.TOTAL]
    ignored = target == objective.ignore_index
    return value.masked_fill_(ignored, 0.0), entropy.masked_fill_(ignored, 0.0)


def backward(
    dvalue: Tensor,
    dentropy: Tensor | None,
    student: Head,
    teacher: Head | None,
    rows: Rows,
    objective: Objective,
    slopes: Slopes,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, weight and bias, in the dtype of x, and each empty unless it is wanted."""
    x, classes = student.x, len(student.weight)
    want_x, want_weight, want_bias = wanted
    dvalue = dvalue.masked_fill(rows.target == objective.ignore_index, 0.0).contiguous()
    by_slopes = dentropy is None and x.dtype != torch.float16
    dweight = slopes.borrowed if slopes.borrowed.numel() else x.new_empty(student.weight.shape if want_weight else 0)
    dbias = x.new_empty(classes if want_bias else 0)
    dx = x.new_zeros(x.shape if want_x and not by_slopes else 0, dtype=torch.float32)

    if want_weight or want_bias or dx.numel():
        student, teacher = student.cast(), teacher and teacher.cast()
        # The incoming gradient goes into the kernel, or else into the slopes' other factor.
        ones = torch.ones_like(dvalue)
        inner, outer = (ones, dvalue) if by_slopes else (dvalue, ones)
        scaled_x = _scaled(x, outer) if by_slopes and want_weight else x
        incoming = (inner, None if dentropy is None else dentropy.contiguous())
        step = _class_step(len(x))
        workspace = launch.new_logits(x, len(x), min(step, classes))
        teacher_workspace = teacher and launch.new_logits(teacher.x, len(x), min(step, classes))
        for chunk, place in _chunks(x, classes, step, slopes.borrowed, slopes.kept):
            dlogits = workspace[:, : chunk.stop - chunk.start]
            if by_slopes and place is not None:
                is_in_the_way = 0 <= place.data_ptr() - dweight.data_ptr() < dweight[: chunk.stop].nbytes
                dlogits = dlogits.copy_(place) if is_in_the_way else place
            elif len(x):
                teacher_logits = None
                if teacher and teacher_workspace is not None:
                    teacher_logits = _project(*teacher, chunk, teacher_workspace[:, : dlogits.shape[1]])
                _project(*student, chunk, dlogits)
                launch.gradient(dlogits, teacher_logits, rows, objective, chunk.start, *incoming)
            if dx.numel():
                _accumulate(dx, dlogits, student.weight[chunk])
            if want_weight:
                torch.mm(dlogits.t(), scaled_x, out=dweight[chunk])
            if want_bias:
                torch.sum(_scaled(dlogits, outer), 0, out=dbias[chunk])
        del workspace, teacher_workspace, dlogits, scaled_x
    return _scaled(slopes.of_x, dvalue) if want_x and by_slopes else dx.to(x.dtype), dweight, dbias


def _scaled(matrix: Tensor, factors: Tensor) -> Tensor:
    """Each row times its float32 factor, rounded once."""
    return torch.mul(matrix, factors[:, None], out=torch.empty_like(matrix))
