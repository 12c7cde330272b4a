"""The losses that patched models use in the place of Transformers' and PyTorch's."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from xpu_core_kernels._hf.labels import checked_labels
from xpu_core_kernels._hf.logits import Logits, materialize, unwrap_logits
from xpu_core_kernels._lib.checks import FLOATS
from xpu_core_kernels._lib.origins import home_of, is_pytorchs
from xpu_core_kernels._lib.public import public
from xpu_core_kernels._ops.losses.cross_entropy import cross_entropy_with
from xpu_core_kernels._ops.losses.options import LossOptions

_STOCK = "transformers.loss.loss_utils"


def _token_loss(logits: Any, labels: Tensor, options: LossOptions) -> Tensor:
    logits = unwrap_logits(logits)
    if isinstance(logits, Logits) and (fused := logits.loss(labels, options)) is not None:
        return fused
    target: Any = labels.full_tensor() if hasattr(labels, "full_tensor") else labels
    target, nan_if_bad = checked_labels(target, logits.shape[1], options.ignore_index)
    logits = materialize(logits, "its loss")
    if logits.dtype is torch.float64:  # Transformers takes this loss in float32 in any case.
        logits = logits.float()
    loss = cross_entropy_with(logits, target, options)
    return loss + nan_if_bad.to(loss.dtype)


class CheckedLoss(nn.CrossEntropyLoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        is_plain = input.ndim == 2 and input.dtype in FLOATS and not target.is_floating_point()
        if not is_plain or not is_pytorchs(functional.cross_entropy):
            return super().forward(input, target)
        reduction: Any = self.reduction
        return _token_loss(input, target, LossOptions(self.weight, self.ignore_index, reduction, self.label_smoothing))


@public
def causal_lm_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **unused: object,
) -> Tensor:
    """A model's `loss_function`, without a float32 copy of the logits."""
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    items = num_items_in_batch
    options = LossOptions(None, ignore_index, "mean" if items is None else "sum", float32=True)
    loss = _token_loss(logits.reshape(-1, vocab_size), shift_labels.reshape(-1).to(logits.device), options)
    if items is None:
        return loss
    return loss / (items.to(loss.device) if isinstance(items, Tensor) else items)


def is_usual(loss: object) -> bool:
    """Whether `loss` is Transformers' own or ours, and no program has replaced the functions behind it.

    Any other loss needs real logits.
    """
    if loss is not causal_lm_loss and not home_of(loss).startswith("transformers.loss."):
        return False
    return home_of(sys.modules[_STOCK].fixed_cross_entropy) == _STOCK and is_pytorchs(functional.cross_entropy)


def is_replaceable(loss: Any) -> bool:
    """Whether `causal_lm_loss` computes the same."""
    return is_usual(loss) and (loss is causal_lm_loss or loss.__name__ == "ForCausalLMLoss")


def restore_loss(model: nn.Module) -> None:
    """Remove our loss from the instance's attributes.

    It is there in older saved models, and where a program has read `loss_function` and assigned it back.
    """
    if vars(model).get("_loss_function") is causal_lm_loss:
        del vars(model)["_loss_function"]
