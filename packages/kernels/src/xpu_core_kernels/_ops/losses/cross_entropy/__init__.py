"""Cross entropy."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from xpu_core_kernels._lib.checks import check_float, last_size
from xpu_core_kernels._lib.errors import InputError
from xpu_core_kernels._lib.public import formula_of, public
from xpu_core_kernels._lib.sharding import CLASSES, has_dtensor
from xpu_core_kernels._lib.shortcuts import with_shortcuts
from xpu_core_kernels._ops.losses.cross_entropy.operator import loss_of_logits
from xpu_core_kernels._ops.losses.launch import Labels
from xpu_core_kernels._ops.losses.options import LossModule, LossOptions, Reduction, checked_labels
from xpu_core_kernels._ops.losses.sharded import sharded_loss


@public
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
    """`torch.nn.functional.cross_entropy`, with logit capping and a z-loss.

    A label that is neither a class nor `ignore_index` makes its loss and its gradient NaN. Raising an error would need
    a wait for the device.

    Args:
        logits: (classes,), (batch, classes) or (batch, classes, ...).
        target: Class indices, in the shape of `logits` without the classes. Or class probabilities, in its shape.
        weight: One weight per class.
        ignore_index: The label of entries that add nothing to the loss or the gradient.
        reduction: "mean", "sum" or "none".
        label_smoothing: The part of the target's probability that is spread over all classes.
        softcap: If given, the logits are first replaced by `softcap * tanh(logits / softcap)`.
        z_loss: Adds `z_loss * logsumexp(logits)**2` for each entry that is not ignored. Class weights leave it alone.
        in_place: Let the backward pass write the gradient over `logits`, which nothing else may then need.
    """
    options = LossOptions(weight, ignore_index, reduction, label_smoothing, softcap, z_loss)
    return cross_entropy_with(logits, target, options, in_place)


@public
class CrossEntropyLoss(LossModule):
    """`cross_entropy` with its options fixed."""

    weight: Tensor | None

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        in_place: bool = False,
    ) -> None:
        super().__init__(ignore_index, reduction, label_smoothing, softcap, z_loss)
        self.register_buffer("weight", weight)
        self.in_place = in_place

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(logits, target, weight=self.weight, in_place=self.in_place, **self._options())


@formula_of("cross_entropy")
def _cross_entropy_formula(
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


@with_shortcuts(tensors=2)
def cross_entropy_with(logits: Tensor, target: Tensor, options: LossOptions, in_place: bool = False) -> Tensor:
    """`cross_entropy` with its options in a bundle."""
    check_float("cross_entropy", "logits", logits)
    last_size("cross_entropy", "logits", logits)
    soft = isinstance(target, Tensor) and target.is_floating_point() and target.shape == logits.shape
    if logits.dim() > 2:
        logits, target = logits.movedim(1, -1), target.movedim(1, -1) if soft else target
    if has_dtensor(logits, target, options.class_weight):
        inputs = ((logits, "."), (target, ".")) if soft else ((logits, CLASSES), (target, ""))
        return sharded_loss(
            "cross_entropy", partial(_with_classes_last, soft=soft, in_place=in_place), options, *inputs
        )
    return _with_classes_last(logits, target, options, soft, in_place)


def _with_classes_last(logits: Tensor, target: Tensor, options: LossOptions, soft: bool, in_place: bool) -> Tensor:
    shape = logits.shape
    if soft:
        labels = _soft_labels(logits, target, options)
    else:
        labels = checked_labels("cross_entropy", target, shape[:-1], shape[-1], options, logits)
    if len(shape) != 2:
        logits = logits.reshape(-1, shape[-1])
    loss = loss_of_logits(logits, labels.class_weight, labels, in_place)
    return loss.view(shape[:-1]) if options.reduction == "none" else loss


def _soft_labels(logits: Tensor, probabilities: Tensor, options: LossOptions) -> Labels:
    """Labels for a target of class probabilities. Both tensors have their classes last."""
    check_float("cross_entropy", "target", probabilities, logits)
    unused = probabilities.new_zeros(logits.shape[:-1], dtype=torch.int64)
    labels = checked_labels("cross_entropy", unused, unused.shape, logits.shape[-1], options, logits)
    if labels.ignore_index >= 0:
        raise InputError("cross_entropy: ignore_index is a class, but target holds probabilities; leave it out.")
    weights = probabilities.reshape(-1, labels.classes)
    dtype = labels.dtype if probabilities.dtype == logits.dtype else torch.float32
    if labels.smoothing:
        weights = weights.float() * (1.0 - labels.smoothing) + labels.smoothing / labels.classes
    if labels.class_weight is not None:
        weights = weights * labels.class_weight
    return labels._replace(class_weight=weights, dtype=dtype)
