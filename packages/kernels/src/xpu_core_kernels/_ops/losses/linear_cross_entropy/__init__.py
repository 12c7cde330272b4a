"""A linear layer and cross entropy, without holding all the logits. `losses/chunks.py` explains how."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional

from xpu_core_kernels._lib import autocast
from xpu_core_kernels._lib.operator import needs_gradient
from xpu_core_kernels._lib.public import FORMULAS, formula_of, public
from xpu_core_kernels._lib.sharding import CLASSES, has_dtensor
from xpu_core_kernels._ops.losses import chunks
from xpu_core_kernels._ops.losses.head import Head, checked_head
from xpu_core_kernels._ops.losses.linear_cross_entropy.operator import loss_of_head
from xpu_core_kernels._ops.losses.options import LossModule, LossOptions, Reduction, checked_labels
from xpu_core_kernels._ops.losses.sharded import sharded_loss

_LEAN_CHUNK_CLASSES = 384, 4096
"""With `low_memory`. Between these limits, a chunk's logits are about six times the size of the input."""


@public
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    low_memory: bool = False,
) -> Tensor:
    """`cross_entropy(linear(x, weight, bias), target, ...)`, with the classes last.

    Args:
        x: (..., hidden).
        weight: (classes, hidden).
        target: Class indices, in the shape of `x` without its last dimension.
        bias: (classes,).
        class_weight: The `weight` of `cross_entropy`, whose other options are the same here.
        low_memory: Compute more logits twice, in smaller chunks. By default, up to 1.5 times the weight's size of
            them, and at most 768 MiB, are kept for the backward pass.
    """
    options = LossOptions(class_weight, ignore_index, reduction, label_smoothing, softcap, z_loss)
    return linear_cross_entropy_with(x, weight, bias, target, options, low_memory)


@public
class LinearCrossEntropyLoss(LossModule):
    """`linear_cross_entropy` with its options fixed. The layer's weight stays the model's, which may tie it."""

    class_weight: Tensor | None

    def __init__(
        self,
        class_weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        low_memory: bool = False,
    ) -> None:
        super().__init__(ignore_index, reduction, label_smoothing, softcap, z_loss)
        self.register_buffer("class_weight", class_weight)
        self.low_memory = low_memory

    def forward(self, x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear_cross_entropy(
            x, weight, target, bias=bias, class_weight=self.class_weight, low_memory=self.low_memory, **self._options()
        )


@formula_of("linear_cross_entropy")
def _linear_cross_entropy_formula(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    class_weight: Tensor | None = None,
    **options: Any,
) -> Tensor:
    logits = functional.linear(x, weight, bias).reshape(-1, weight.shape[0])
    loss: Tensor = FORMULAS["cross_entropy"](logits, target.reshape(-1), weight=class_weight, **options)
    return loss.reshape(target.shape) if loss.dim() else loss


def linear_cross_entropy_with(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: LossOptions, low_memory: bool
) -> Tensor:
    """`linear_cross_entropy` with its options in a bundle."""
    op = "linear_cross_entropy"
    if has_dtensor(x, weight, bias, target, options.class_weight):
        local = partial(_weight_first, low_memory=low_memory)
        return sharded_loss(op, local, options, (weight, CLASSES + "."), (bias, CLASSES), (x, "."), (target, ""))
    head = checked_head(op, Head(x, weight, bias))
    labels = checked_labels(op, target, x.shape[:-1], weight.shape[0], options, x)
    x, weight, bias = head = head.cast() if autocast.is_on(x) else head
    step, (fewest, most) = chunks.CHUNK_CLASSES, _LEAN_CHUNK_CLASSES
    if low_memory:
        step = min(step, max(x.shape[1] // 64, 1) * fewest, most)
    loss = loss_of_head(x, weight, bias, labels, step, chunks.plan_stash(head, needs_gradient(head), low_memory))
    return loss.view(target.shape) if options.reduction == "none" else loss


def _weight_first(
    weight: Tensor, bias: Tensor | None, x: Tensor, target: Tensor, options: LossOptions, low_memory: bool
) -> Tensor:
    """The loss with the weight as its first argument, so that the head keeps its sharding and the tokens are moved."""
    return linear_cross_entropy_with(x, weight, bias, target, options, low_memory)
