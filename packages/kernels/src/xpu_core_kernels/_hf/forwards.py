"""The `forward` methods that patched modules get. Each is made from the original one."""

import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from xpu_core_kernels._hf.labels import checked_labels
from xpu_core_kernels._lib.modules import is_plain_linear
from xpu_core_kernels._lib.public import public
from xpu_core_kernels._ops.activations.glu import GEGLUMLP, SwiGLUMLP
from xpu_core_kernels._ops.embeddings.rope import rope
from xpu_core_kernels._ops.losses.cross_entropy import CrossEntropyLoss, cross_entropy_with
from xpu_core_kernels._ops.losses.linear_cross_entropy import linear_cross_entropy_with
from xpu_core_kernels._ops.losses.options import LossOptions
from xpu_core_kernels._ops.norms.layer_norm import LayerNorm
from xpu_core_kernels._ops.norms.rms_norm import rms_norm

Forward = Callable[..., Any]
_NOTHING_TO_MASK = ("input_ids", "inputs_embeds", "use_cache", "return_dict", "num_items_in_batch", "shift_labels")


def _llama_norm(self: Any, hidden_states: Tensor) -> Tensor:
    return rms_norm(hidden_states, self.weight, self.variance_epsilon)


def _gemma_norm(self: Any, x: Tensor) -> Tensor:
    return rms_norm(x, self.weight, self.eps, 1.0, "gemma")


def _apply_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> tuple[Tensor, Tensor]:
    q, k = rope(q.transpose(1, unsqueeze_dim), k.transpose(1, unsqueeze_dim), cos, sin)
    return q.transpose(1, unsqueeze_dim), k.transpose(1, unsqueeze_dim)


def with_global(function: Any, name: str, value: object) -> Forward | None:
    """A copy of `function` that sees `value` under the global `name`, or None if it never looks that up.

    Transformers changes its attention code from release to release. Reusing it follows every release, and
    leaves other models of the same class alone.
    """
    scope, closure = function.__globals__, function.__closure__
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        if name not in function.__code__.co_names:
            return None
        # Without `__name__`, torch.compile reads these globals and not the module's.
        scope = {key: entry for key, entry in scope.items() if key != "__name__"} | {name: value}
    else:
        replacement = with_global(inner, name, value)
        if replacement is None or not any(cell.cell_contents is inner for cell in closure or ()):
            return None
        closure = tuple(CellType(replacement) if cell.cell_contents is inner else cell for cell in closure)
    copy = FunctionType(function.__code__.replace(), scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    copy.__dict__.update(function.__dict__, **({} if inner is None else {"__wrapped__": replacement}))
    return copy


def _next_tokens(
    labels: Tensor, shift_labels: Tensor | None, classes: int, ignore_index: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    return checked_labels(shift_labels.reshape(-1).to(device), classes, ignore_index)  # type: ignore[no-any-return]


class _CheckedLoss(CrossEntropyLoss):
    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        labels, alarm = checked_labels(labels, logits.shape[-1], self.ignore_index)
        loss = super().forward(logits, labels)
        return loss + alarm.to(loss.dtype)  # type: ignore[no-any-return]


def _per_item(loss: Tensor, items: Tensor | int | None) -> Tensor:
    if items is None:
        return loss
    return loss / (items.to(loss.device) if isinstance(items, Tensor) else items)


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
    target, alarm = _next_tokens(labels, shift_labels, vocab_size, ignore_index, logits.device)
    options = LossOptions(None, ignore_index, "mean" if num_items_in_batch is None else "sum", float32=True)
    return _per_item(cross_entropy_with(logits.reshape(-1, vocab_size), target, options) + alarm, num_items_in_batch)


def _causal_lm(original: Forward, capped: bool) -> Forward:
    from transformers.modeling_outputs import CausalLMOutputWithPast

    names = list(inspect.signature(original).parameters)[1:]

    # Trainer and generate read the signature.
    @functools.wraps(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        labels, keep = given.pop("labels", None), given.pop("logits_to_keep", 0)
        fusable = self.loss_function is causal_lm_loss and is_plain_linear(self.lm_head)
        if labels is None or not self.training or not fusable or isinstance(keep, Tensor) or keep:
            return original(self, *args, **kwargs)

        return_dict = given.pop("return_dict", None)
        outputs = self.model(**given, return_dict=True)
        hidden = outputs.last_hidden_state.flatten(0, -2)
        items, ignore_index = given.get("num_items_in_batch"), given.get("ignore_index", -100)
        classes = self.lm_head.weight.shape[0]
        target, alarm = _next_tokens(labels, given.get("shift_labels"), classes, ignore_index, hidden.device)
        softcap = self.config.final_logit_softcapping if capped else None
        options = LossOptions(None, ignore_index, "mean" if items is None else "sum", softcap=softcap, float32=True)
        loss = linear_cross_entropy_with(hidden, self.lm_head.weight, self.lm_head.bias, target, options, False)
        rest = {key: value for key, value in outputs.items() if key != "last_hidden_state"}
        result = CausalLMOutputWithPast(loss=_per_item(loss + alarm, items), **rest)
        return result if (self.config.return_dict if return_dict is None else return_dict) else result.to_tuple()

    return forward


def _decoder(original: Forward) -> Forward | None:
    """Transformers leaves the causal mask to SDPA where the positions' values allow it, which it cannot see in a graph.

    Attention with a mask is far slower. Where no mask, positions or cache are given, no value needs to be seen.
    """
    unmasked = with_global(original, "create_causal_mask", lambda *args, **kwargs: None)
    if unmasked is None:
        return None

    @functools.wraps(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_plain = (
            is_compiling()
            and self.training
            and self.config._attn_implementation == "sdpa"
            and getattr(self.config, "is_causal", True)
            and len(args) < 2
            and all(value is None or name in _NOTHING_TO_MASK for name, value in kwargs.items())
        )
        return (unmasked if is_plain else original)(self, *args, **kwargs)

    return forward


MAKERS: dict[str, Callable[[Forward], Forward | None]] = {
    "rms_norm": lambda original: _llama_norm,
    "rms_norm:gemma": lambda original: _gemma_norm,
    "layer_norm": lambda original: LayerNorm.forward,
    "swiglu": lambda original: SwiGLUMLP.forward,
    "geglu": lambda original: GEGLUMLP.forward,
    "rope": lambda original: with_global(original, "apply_rotary_pos_emb", _apply_rope),
    "decoder": _decoder,
    "cross_entropy": lambda original: with_global(original, "CrossEntropyLoss", _CheckedLoss),
    "linear_cross_entropy": lambda original: _causal_lm(original, capped=False),
    "linear_cross_entropy:capped": lambda original: _causal_lm(original, capped=True),
}
"""By recipe, which is an op's name and perhaps a variant. None means that the original does not fit the recipe."""
