"""The operator behind `linear_cross_entropy`: both passes go through the classes in chunks.

Gradients are computed in the backward pass from the true incoming gradient, so loss scaling and `reduction="none"` need
nothing special.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from xpu_core_kernels._lib import bundles
from xpu_core_kernels._lib.layout import ceil_div
from xpu_core_kernels._lib.operator import define, only_wanted
from xpu_core_kernels._ops.losses import chunks, launch
from xpu_core_kernels._ops.losses.chunks import Stash, StashPlan
from xpu_core_kernels._ops.losses.head import Head
from xpu_core_kernels._ops.losses.launch import Labels

_MOST_PIECES = 32
"""A summary that has this many pieces is merged into one before it takes more."""
_Outputs = tuple[Tensor, Tensor, Tensor, Tensor]
"""The loss, its statistics, and the two parts of the stash."""


def _chunk_matrix(workspace: Tensor, height: int, classes: slice) -> Tensor:
    width = classes.stop - classes.start
    return workspace[: height * width].view(height, width)


def _allocate(x: Tensor, weight: Tensor, bias: Tensor | None, labels: Labels, step: int, plan: StashPlan) -> _Outputs:
    return (*launch.new_results(labels), *chunks.new_stash(x, weight, plan))


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, labels: Labels, step: int, plan: StashPlan) -> _Outputs:
    head, stash = Head(x, weight, bias), chunks.new_stash(x, weight, plan)
    loss, statistics = launch.new_results(labels)
    summary, filled = launch.new_summary(labels, min(ceil_div(len(weight), step), _MOST_PIECES)), 0
    workspace = x.new_empty(len(x) * min(step, len(weight)))
    chunks.clear_gap(stash, len(workspace))
    for classes, place in chunks.class_chunks(head, step, stash):
        if filled == len(summary):
            launch.merge(summary, labels, loss, statistics)
            summary[0], filled = launch.piece_of(statistics), 1
        logits = head.logits(classes, _chunk_matrix(workspace, len(x), classes) if place is None else place)
        launch.scan(logits, labels, summary, filled, classes.start)
        filled += 1
    launch.merge(summary[:filled], labels, loss, statistics)
    launch.merge_ranks(labels, loss, statistics)
    return loss, statistics, *stash


def _allocate_gradients(
    dloss: Tensor, statistics: Tensor, head: Head, labels: Labels, step: int, stash: Stash, wanted: list[bool]
) -> tuple[Tensor, ...]:
    return chunks.empty_gradients(head.x, head.weight, wanted)


def _gradients(
    dloss: Tensor, statistics: Tensor, head: Head, labels: Labels, step: int, stash: Stash, wanted: list[bool]
) -> tuple[Tensor, Tensor, Tensor]:
    def logit_gradients() -> Iterator[tuple[slice, Tensor]]:
        workspace = head.x.new_empty(len(head.x) * min(step, len(head.weight)))
        for classes, place in chunks.class_chunks(head, step, stash):
            dlogits = _chunk_matrix(workspace, len(head.x), classes)
            logits = head.logits(classes, dlogits) if place is None else place
            launch.gradient(logits, labels, statistics, dloss, dlogits, classes.start)
            yield classes, dlogits

    return chunks.head_gradients(head, logit_gradients(), stash, wanted)


def _save(
    ctx: Any,
    output: _Outputs,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Labels,
    step: int,
    plan: StashPlan,
) -> None:
    _, statistics, borrowed, kept = output
    bundles.save(ctx, statistics, Head(x, weight, bias), labels, step, kept)
    chunks.hold_borrowed(ctx, borrowed, plan)


def _backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
    statistics, head, labels, step, kept = bundles.saved(ctx)
    stash, borrows = chunks.take_stash(ctx, kept, dloss)
    gradients, wanted = _gradients if borrows else _gradients_op, list(ctx.needs_input_grad[: len(head)])
    return only_wanted(ctx, gradients(dloss, statistics, head, labels, step, stash, wanted))


_gradients_op = define("linear_cross_entropy_backward", _gradients, _allocate_gradients)
loss_of_head = define("linear_cross_entropy", _forward, _allocate, _save, _backward, first_only=True)
