"""The forward and the backward pass, neither of which holds all the logits.

A token's value depends on its own logits alone, so its gradient is the incoming one, a number, times a "slope" that the
forward pass can compute. That pass goes through the tokens, a few whole rows at a time, and multiplies their slopes by
the weight. A frozen head then needs two matrix products in all, and keeps no logits.

The weight's gradient needs the incoming one first, so the backward pass goes through the classes, as `losses/chunks.py`
describes, with slopes in the stash in place of logits. Nothing stashed is used if the entropy has a gradient, or in
float16, where only the scaled gradient is safe from underflow.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from xpu_core_kernels._lib.layout import dense
from xpu_core_kernels._ops.losses import chunks
from xpu_core_kernels._ops.losses.chunks import Stash
from xpu_core_kernels._ops.losses.distributions import launch
from xpu_core_kernels._ops.losses.distributions.launch import Objective, Rows, Softmax
from xpu_core_kernels._ops.losses.head import Head

WORKSPACE = 80 * 2**20
"""The logits of one head that are computed at a time. A large head may have up to a quarter of its own size."""
STEP = 256
"""Rows and classes are taken in multiples of this."""


class Incoming(NamedTuple):
    """The gradients of each token's value and entropy."""

    dvalue: Tensor
    dentropy: Tensor | None


def _class_step(height: int) -> int:
    return min(max(WORKSPACE // max(height, 1) // STEP, 1) * STEP, chunks.CHUNK_CLASSES)


def forward(
    student: Head, teacher: Head | None, rows: Rows, objective: Objective, moments: bool, x_slopes: Tensor, stash: Stash
) -> None:
    """Fill `rows`, the stash, and the slopes of x unless that tensor is empty."""
    # Under autocast each pass makes its own copy of the weights, so that none is kept in between.
    student, teacher = student.cast(), teacher and teacher.cast()
    (height, hidden), classes = student.x.shape, len(student.weight)
    # Ranks that share the classes must take the same steps, though the last may have fewer of them.
    step = max(WORKSPACE // objective.classes, hidden // 4, STEP) // STEP * STEP
    workspace = launch.new_logits(student.x, min(step, height), classes)
    teacher_workspace = teacher and launch.new_logits(teacher.x, min(step, height), classes)
    all_chunks = chunks.class_chunks(student, _class_step(height), stash)
    places = [(chunk, place) for chunk, place in all_chunks if place is not None]
    chunks.clear_gap(stash, height * _class_step(height))
    ones = rows.summary.new_ones(len(workspace))

    def summarise(head: Head, softmax: Softmax, tokens: slice, room: Tensor, out: Tensor) -> Tensor:
        x = head.x[tokens]
        logits = head._replace(x=x).logits(slice(None), room[: len(x)])
        launch.scan(logits, rows.target[tokens], objective, softmax, moments, out)
        return logits

    for first in range(0, height, step):
        tokens, teacher_logits = slice(first, first + step), None
        part = rows.part(tokens)
        logits = summarise(student, objective.student, tokens, workspace, part.summary)
        if teacher and objective.teacher and teacher_workspace is not None:
            teacher_logits = summarise(teacher, objective.teacher, tokens, teacher_workspace, part.teacher_summary)
            launch.compare(logits, teacher_logits, part, objective)
        if x_slopes.numel() or places:
            launch.gradient(logits, teacher_logits, part, objective, 0, ones)
        if x_slopes.numel():
            torch.mm(logits, student.weight, out=x_slopes[tokens])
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
    incoming: Incoming,
    student: Head,
    teacher: Head | None,
    rows: Rows,
    objective: Objective,
    x_slopes: Tensor,
    stash: Stash,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, weight and bias, in the dtype of x. Each is empty unless it is wanted."""
    want_x, want_weight, want_bias = wanted
    dvalue = incoming.dvalue.masked_fill(rows.target == objective.ignore_index, 0.0).contiguous()
    by_slopes = incoming.dentropy is None and student.x.dtype != torch.float16
    by_chunks = want_x and not by_slopes, want_weight, want_bias
    if any(by_chunks):
        student, teacher = student.cast(), teacher and teacher.cast()
    # With slopes, the incoming gradient scales the products' other factor. Otherwise the kernel applies it.
    for_kernel = Incoming(torch.ones_like(dvalue) if by_slopes else dvalue, dense(incoming.dentropy))
    dlogits = _logit_gradients(for_kernel, student, teacher, rows, objective, stash, by_slopes)
    dx, dweight, dbias = chunks.head_gradients(student, dlogits, stash, by_chunks, dvalue if by_slopes else None)
    return chunks.scale_rows(x_slopes, dvalue) if want_x and by_slopes else dx, dweight, dbias


def _logit_gradients(
    incoming: Incoming,
    student: Head,
    teacher: Head | None,
    rows: Rows,
    objective: Objective,
    stash: Stash,
    use_stash: bool,
) -> Iterator[tuple[slice, Tensor]]:
    """Each chunk's classes and the gradient of its logits, which is valid until the next one is asked for."""
    height, step = len(student.x), _class_step(len(student.x))
    width = min(step, len(student.weight))
    workspace, teacher_workspace = (
        launch.new_logits(student.x, height, width),
        teacher and launch.new_logits(teacher.x, height, width),
    )
    for classes, place in chunks.class_chunks(student, step, stash):
        dlogits = workspace[:, : classes.stop - classes.start]
        if use_stash and place is not None:
            # The product may not read the part of the borrowed memory that it writes.
            overlaps = 0 <= place.data_ptr() - stash.borrowed.data_ptr() < stash.borrowed[: classes.stop].nbytes
            dlogits = dlogits.copy_(place) if overlaps else place
        elif height:
            teacher_logits = None
            if teacher and teacher_workspace is not None:
                teacher_logits = teacher.logits(classes, teacher_workspace[:, : dlogits.shape[1]])
            launch.gradient(student.logits(classes, dlogits), teacher_logits, rows, objective, classes.start, *incoming)
        yield classes, dlogits
