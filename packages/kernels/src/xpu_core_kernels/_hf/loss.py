"""The losses that patched models use in the place of Transformers' and PyTorch's."""

from typing import Any

from torch import Tensor, nn

from xpu_core_kernels._hf.labels import checked_labels
from xpu_core_kernels._hf.logits import Logits, made
from xpu_core_kernels._lib.public import public
from xpu_core_kernels._ops.losses.cross_entropy import cross_entropy_with
from xpu_core_kernels._ops.losses.options import LossOptions


def _token_loss(logits: Tensor | Logits, labels: Tensor, options: LossOptions) -> Tensor:
    if isinstance(logits, Logits) and (fused := logits.loss(labels, options)) is not None:
        return fused
    target: Any = labels.full_tensor() if hasattr(labels, "full_tensor") else labels
    target, alarm = checked_labels(target, logits.shape[1], options.ignore_index)
    loss = cross_entropy_with(made(logits, "its loss"), target, options)
    return loss + alarm.to(loss.dtype)  # type: ignore[no-any-return]


class CheckedLoss(nn.CrossEntropyLoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if input.ndim != 2 or target.is_floating_point():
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


def has_usual_loss(model: Any) -> bool:
    """Whether its `loss_function` is Transformers' own or ours. Another might need the logits to be a tensor."""
    loss = getattr(model, "_loss_function", None)
    return loss is None or loss is causal_lm_loss or getattr(loss, "__module__", "").startswith("transformers.loss")


def replace_loss(model: Any) -> bool:
    """Give the model `causal_lm_loss`, if that is what it has."""
    if has_usual_loss(model) and model.loss_function.__name__ in ("ForCausalLMLoss", causal_lm_loss.__name__):
        model.loss_function = causal_lm_loss
    return model.loss_function is causal_lm_loss


def restore_loss(model: nn.Module) -> None:
    if vars(model).get("_loss_function") is causal_lm_loss:
        del vars(model)["_loss_function"]
