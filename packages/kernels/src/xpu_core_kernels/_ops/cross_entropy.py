"""Cross entropy."""

from typing import Any

import torch
from torch import Tensor

from .. import _autocast
from .._checks import check_float, last_size
from .._layout import empty_dense
from .._operator import define, is_plain
from . import loss_launch
from .loss_launch import Labels
from .loss_options import LossOptions, Reduction, checked_labels, reduce


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    in_place: bool = False,
) -> Tensor:
    """`torch.nn.functional.cross_entropy` for class indices, with logit capping and a z-loss.

    A label that is neither a class nor `ignore_index` makes its loss and its gradient NaN. Raising an error would need
    a wait for the device.

    Args:
        logits: (classes,), (batch, classes) or (batch, classes, ...).
        target: Class indices, in the shape of `logits` without the classes.
        weight: One weight per class.
        ignore_index: The label of entries that add nothing to the loss or the gradient.
        reduction: "mean", "sum" or "none".
        label_smoothing: The part of the target's probability that is spread over all classes.
        softcap: If given, the logits are first replaced by `softcap * tanh(logits / softcap)`.
        z_loss: Adds `z_loss * logsumexp(logits)**2` for each entry that is not ignored. Class weights leave it alone.
        in_place: Let the backward pass write the gradient over `logits`, which nothing else may then need.
    """
    options = LossOptions(weight, ignore_index, reduction, label_smoothing, softcap, z_loss)
    loss = float32_cross_entropy(logits, target, options, in_place)
    return loss if _autocast.is_on(logits) else loss.to(logits.dtype)


def float32_cross_entropy(logits: Tensor, target: Tensor, options: LossOptions, in_place: bool = False) -> Tensor:
    """`cross_entropy` before its result is rounded to the dtype of the logits."""
    check_float("cross_entropy", "logits", logits)
    last_size("cross_entropy", "logits", logits)
    if logits.dim() > 2:
        logits = logits.movedim(1, -1)
    shape, classes = logits.shape[:-1], logits.shape[-1]
    labels = checked_labels("cross_entropy", target, shape, classes, options, logits)
    if logits.dim() != 2:
        logits = logits.reshape(-1, classes)
    loss, lse, share, _ = _cross_entropy_op(logits, *labels, in_place)
    return reduce(loss, lse, share, target, options)


def _allocate(logits: Tensor, target: Tensor, *options: object) -> loss_launch.RowResults:
    return loss_launch.new_results(target)


def _forward(
    logits: Tensor,
    target: Tensor,
    class_weight: Tensor | None,
    classes: int,
    ignore_index: int,
    smoothing: float,
    softcap: float,
    in_place: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    labels = Labels(target, class_weight, classes, ignore_index, smoothing, softcap)
    summary = loss_launch.new_summary(target, 1)
    loss_launch.scan(logits, labels, summary)
    return loss_launch.merge(summary, labels)


def _allocate_gradient(dloss: Tensor, dlse: Tensor | None, statistics: Tensor, logits: Tensor, *rest: object) -> Tensor:
    return empty_dense(logits, logits.dtype)


def _gradient(
    dloss: Tensor,
    dlse: Tensor | None,
    statistics: Tensor,
    logits: Tensor,
    target: Tensor,
    class_weight: Tensor | None,
    classes: int,
    ignore_index: int,
    smoothing: float,
    softcap: float,
) -> Tensor:
    out = empty_dense(logits, logits.dtype)
    labels = Labels(target, class_weight, classes, ignore_index, smoothing, softcap)
    loss_launch.gradient(logits, labels, statistics, dloss, dlse, out)
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: loss_launch.RowResults) -> None:
    ctx.save_for_backward(output[3], *inputs[:3])
    ctx.options = inputs[3:]
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, dloss: Tensor | None, dlse: Tensor | None, *unused: None) -> tuple[Tensor]:
    statistics, logits, target, class_weight = ctx.saved_tensors
    *options, in_place = ctx.options
    labels = Labels(target, class_weight, *options)
    dloss = statistics.new_zeros(target.shape) if dloss is None else dloss
    if in_place and is_plain(dloss, dlse, logits) and logits.is_contiguous():
        loss_launch.gradient(logits, labels, statistics, dloss, dlse, logits)
        # Whatever else saved the logits now fails in its backward pass, instead of reading our gradient.
        torch.autograd.graph.increment_version(logits)
        return (logits.detach(),)
    return (_gradient_op(dloss, dlse, statistics, logits, *labels),)


_gradient_op = define("cross_entropy_backward", _gradient, _allocate_gradient, 6)
_cross_entropy_op = define("cross_entropy", _forward, _allocate, 3, _save, _backward)
