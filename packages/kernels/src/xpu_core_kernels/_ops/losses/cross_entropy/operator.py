"""The operator behind `cross_entropy`, and its gradient.

The labels' `class_weight` is also an argument of its own, so that autograd gives a gradient to class probabilities.
"""

from typing import Any

import torch
from torch import Tensor

from xpu_core_kernels._lib.layout import empty_dense
from xpu_core_kernels._lib.operator import define, is_plain
from xpu_core_kernels._lib.shortcuts import with_shortcuts
from xpu_core_kernels._ops.losses import launch
from xpu_core_kernels._ops.losses.launch import Labels

_Outputs = tuple[Tensor, Tensor]
"""The loss and its statistics."""


def _allocate(logits: Tensor, class_weight: Tensor | None, labels: Labels, in_place: bool) -> _Outputs:
    return launch.new_results(labels)


def _forward(logits: Tensor, class_weight: Tensor | None, labels: Labels, in_place: bool) -> _Outputs:
    loss, statistics = launch.new_results(labels)
    pieces = launch.pieces_in(logits.shape[1])
    summary = launch.new_summary(labels, pieces) if pieces > 1 else None
    launch.scan(logits, labels, statistics if summary is None else summary)
    launch.merge(summary, labels, loss, statistics)
    launch.merge_ranks(labels, loss, statistics)
    return loss, statistics


def _allocate_gradient(dloss: Tensor, statistics: Tensor, logits: Tensor, labels: Labels) -> Tensor:
    return empty_dense(logits, logits.dtype)


def _gradient(dloss: Tensor, statistics: Tensor, logits: Tensor, labels: Labels) -> Tensor:
    dlogits = empty_dense(logits, logits.dtype)
    launch.gradient(logits, labels, statistics, dloss, dlogits)
    return dlogits


def _save(
    ctx: Any, output: _Outputs, logits: Tensor, class_weight: Tensor | None, labels: Labels, in_place: bool
) -> None:
    _, statistics = output
    # `bundles.save` would add several percent to a small call.
    target, class_weight, *ctx.options = labels
    ctx.save_for_backward(statistics, logits, target, class_weight)
    ctx.in_place = in_place


def _probabilities_gradient(logits: Tensor, labels: Labels, dloss: Tensor) -> Tensor:
    """Learnt targets are rare, so PyTorch's own ops give their gradient."""
    logits = logits.float()
    if labels.softcap:
        logits = labels.softcap * torch.tanh(logits / labels.softcap)
    return -logits.log_softmax(-1) * (dloss.float()[..., None] / (logits.shape[0] if labels.reduction == "mean" else 1))


@with_shortcuts(tensors=5)
def _logits_gradient(dloss: Tensor, statistics: Tensor, logits: Tensor, *labels: Any) -> Tensor:
    return _gradient_op(dloss, statistics, logits, Labels(*labels))


def _backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, Tensor | None]:
    statistics, logits, target, class_weight = ctx.saved_tensors
    labels = Labels(target, class_weight, *ctx.options)
    want_logits, want_probabilities, *_ = ctx.needs_input_grad
    dprobabilities = _probabilities_gradient(logits, labels, dloss) if want_probabilities else None
    if not want_logits:
        return None, dprobabilities
    if ctx.in_place and is_plain(dloss, logits) and logits.is_contiguous():
        launch.gradient(logits, labels, statistics, dloss, logits)
        # Whatever else saved the logits now fails in its backward pass, instead of reading our gradient.
        torch.autograd.graph.increment_version(logits)
        return logits.detach(), dprobabilities
    return _logits_gradient(dloss, statistics, logits, *labels), dprobabilities


_gradient_op = define("cross_entropy_backward", _gradient, _allocate_gradient)
loss_of_logits = define("cross_entropy", _forward, _allocate, _save, _backward, first_only=True)
