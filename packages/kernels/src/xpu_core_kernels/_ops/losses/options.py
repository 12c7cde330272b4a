"""The options that both cross entropies take, and their checks."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from xpu_core_kernels._lib import autocast
from xpu_core_kernels._lib.checks import INTEGERS, check_tensor, check_vector, number, positive
from xpu_core_kernels._lib.errors import InputError, InputTypeError, UnsupportedError
from xpu_core_kernels._lib.sharding import Vocabulary
from xpu_core_kernels._ops.losses.launch import Labels

Reduction = Literal["mean", "sum", "none"]


class LossOptions(NamedTuple):
    """A loss's options as the caller gave them, not yet checked."""

    class_weight: Tensor | None = None
    ignore_index: int = -100
    reduction: Reduction = "mean"
    label_smoothing: float = 0.0
    softcap: float | None = None
    z_loss: float = 0.0
    float32: bool = False
    """Give a float32 loss whatever the logits are, as Transformers does."""
    vocabulary: Vocabulary | None = None


def checked_labels(
    op: str, target: Tensor, shape: tuple[int, ...], classes: int, options: LossOptions, logits: Tensor
) -> Labels:
    """Check `target`, which must have `shape`, and the options, and bundle them for the kernels.

    `logits` gives the device and the dtype. For a fused head, it is the hidden states.
    """
    check_tensor(op, "target", target, logits)
    if target.dtype not in INTEGERS:
        raise InputTypeError(f"{op}: target is {target.dtype}; pass integer class indices.")
    if target.shape != shape:
        raise InputError(f"{op}: target has shape {tuple(target.shape)}; pass one of shape {tuple(shape)}.")
    if classes == 0:
        raise InputError(f"{op}: there are no classes; pass at least one.")
    class_weight, (first, classes, group) = options.class_weight, options.vocabulary or (0, classes, "")
    check_vector(op, "the class weight", class_weight, classes, logits)
    if class_weight is not None and class_weight.requires_grad and torch.is_grad_enabled():
        raise UnsupportedError(f"{op}: the class weight requires a gradient, which it has none of; pass it detached.")
    if not isinstance(options.ignore_index, int):
        raise InputTypeError(f"{op}: ignore_index is a {type(options.ignore_index).__name__}; pass an int.")
    if options.reduction not in ("mean", "sum", "none"):
        raise InputError(f'{op}: reduction is {options.reduction!r}; use "mean", "sum" or "none".')
    smoothing = number(op, "label_smoothing", options.label_smoothing)
    if not 0.0 <= smoothing <= 1.0:
        raise InputError(f"{op}: label_smoothing is {smoothing}; pass a value from 0 to 1.")
    softcap = 0.0 if options.softcap is None else positive(op, "softcap", options.softcap)
    z_loss = number(op, "z_loss", options.z_loss)
    class_weight = None if class_weight is None else class_weight.float()
    if target.dim() != 1 or target.dtype != torch.int64:
        target = target.reshape(-1).long()
    dtype = torch.float32 if options.float32 or autocast.is_on(logits) else logits.dtype
    terms = smoothing, softcap, z_loss
    return Labels(target, class_weight, classes, options.ignore_index, *terms, options.reduction, dtype, first, group)


class LossModule(nn.Module):
    def __init__(
        self, ignore_index: int, reduction: Reduction, label_smoothing: float, softcap: float | None, z_loss: float
    ) -> None:
        super().__init__()
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = label_smoothing
        self.softcap = softcap
        self.z_loss = z_loss

    def _options(self) -> dict[str, Any]:
        return {
            "ignore_index": self.ignore_index,
            "reduction": self.reduction,
            "label_smoothing": self.label_smoothing,
            "softcap": self.softcap,
            "z_loss": self.z_loss,
        }
