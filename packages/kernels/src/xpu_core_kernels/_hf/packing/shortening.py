"""Runs a decoder on one row with only the tokens that the labels need, once a trial has shown that it may."""

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from xpu_core_kernels._hf.lazy_mask import LazyMask
from xpu_core_kernels._hf.packing import layout, masks, obstacles

Forward = Callable[..., Any]
_IGNORED = -100
#: Packing has a cost of its own, so it must keep no more than this share of the tokens.
_MOST_KEPT = 0.95
#: By how much of its size a trial's hidden state may differ, in float32 and in 16 bits.
_TOLERANCE, _TOLERANCE_16 = 1e-3, 0.06
_verdicts: weakref.WeakKeyDictionary[nn.Module, dict[object, bool]] = weakref.WeakKeyDictionary()


def run_shortened(
    forward: Forward, model: nn.Module, modules: list[Any], given: dict[str, Any], labels: Tensor
) -> tuple[Any, str]:
    """The decoder's output, or None if the whole batch must run; and a phrase for the report, if there was a gain.

    `modules` are the decoder's, with itself first, and `given` are the arguments of its call from `model`.
    """
    decoder, options = modules[0], dict(given)
    ids = options.pop("input_ids")
    padding, positions = options.pop("attention_mask", None), options.pop("position_ids", None)
    batch, length = ids.shape
    if not (masks.has_columns(padding, length) and masks.has_columns(positions, length)):
        return None, ""
    columns = torch.arange(length, device="cpu")
    positions = (columns if positions is None else positions.cpu()).expand(batch, -1)
    is_real = (torch.ones_like(columns) if padding is None else padding.cpu()).bool().expand(batch, -1)
    is_needed = labels.cpu() != _IGNORED
    is_needed[:, :-1] |= is_needed[:, 1:].clone()  # Most models shift the labels by one, and a few do not.
    has_documents = padding is None and not _makes_a_cache(decoder, options)  # Transformers' own rule
    rows = layout.documents(batch, length, positions if has_documents else None)
    longest_shared = 0 if obstacles.drops_out(modules) else _window_of(decoder)
    packed = layout.pack(rows, ids.cpu(), positions, is_real, is_needed & is_real, longest_shared)
    if packed is None or len(packed.sources) > _MOST_KEPT * ids.numel():
        return None, ""
    obstacle = "a label follows padding" if (is_needed & ~is_real).any() else None
    obstacle = obstacle or obstacles.to_packing(model, modules, options)
    if not obstacle and not _is_tokenwise(forward, modules, ids):
        obstacle = "a trial showed that its tokens depend on more than attention and their positions"
    if obstacle:
        return None, f"ran whole, because {obstacle}"
    return _run(forward, packed, ids, positions, options)[0], f"ran {len(packed.sources)} of {ids.numel()} tokens"


def _makes_a_cache(decoder: Any, options: dict[str, Any]) -> bool:
    if decoder.training and getattr(decoder, "gradient_checkpointing", False):
        return False
    asked = options.get("use_cache")
    return bool(getattr(decoder.config, "use_cache", False) if asked is None else asked)


def _window_of(decoder: Any) -> float:
    return getattr(decoder.config, "sliding_window", None) or math.inf


def _run(
    forward: Forward, packed: layout.Packed, ids: Tensor, positions: Tensor, options: dict[str, Any]
) -> tuple[Any, list[LazyMask]]:
    """The output, with hidden states in the shape of the whole batch, and the masks that were used."""
    inputs = {
        "input_ids": ids.flatten()[packed.sources.to(ids.device)][None],
        "position_ids": positions.flatten()[packed.sources][None].to(ids.device),
    }
    with masks.laid_out(packed.layout) as used:
        output = forward(**options | inputs | {"use_cache": False, "return_dict": True})
    hidden = output.last_hidden_state[0]
    output.last_hidden_state = hidden.index_select(0, packed.places.to(hidden.device)).unflatten(0, ids.shape)
    return output, used


def _is_tokenwise(forward: Forward, modules: list[Any], like: Tensor) -> bool:
    """The trial's verdict, which holds until a module or its code is exchanged."""
    decoder = modules[0]
    classes: dict[Any, None] = dict.fromkeys(map(type, modules))
    key = decoder.config._attn_implementation, len(modules), *((cls, cls.forward) for cls in classes)
    verdicts = _verdicts.setdefault(decoder, {})
    if key not in verdicts:
        training = [module for module in modules if module.training]
        try:
            for module in training:
                vars(module)["training"] = False
            with torch.no_grad():
                verdicts[key] = _passes_trial(forward, decoder, like)
        finally:
            for module in training:
                vars(module)["training"] = True
    return verdicts[key]


def _passes_trial(forward: Forward, decoder: Any, like: Tensor) -> bool:
    """Whether every layer uses our mask, and packing keeps the hidden states of a small batch.

    Its first two rows start alike, and its third has padding on the left.
    """
    columns = torch.arange(16, device="cpu").expand(4, 16)
    ids = (columns * 7 + 5 + torch.tensor([0, 0, 3, 11], device="cpu")[:, None]) % decoder.config.vocab_size
    ids[1, 10:] = ids[2, 10:]
    is_real = columns >= torch.tensor([0, 0, 5, 0], device="cpu")[:, None]
    packed = layout.pack(layout.documents(4, 16, None), ids, columns, is_real, is_real, _window_of(decoder))
    assert packed is not None
    ids = ids.to(like)
    whole = forward(input_ids=ids, attention_mask=is_real.to(like), use_cache=False, return_dict=True).last_hidden_state
    output, used = _run(forward, packed, ids, columns, {})
    if any(mask.was_built for mask in used) or sum(mask.served for mask in used) < decoder.config.num_hidden_layers:
        return False
    errors = ((output.last_hidden_state - whole).float().norm(dim=-1) / whole.float().norm(dim=-1)).cpu()
    is_float32 = whole.dtype == torch.float32 and not torch.is_autocast_enabled(whole.device.type)
    # Each row's median, since a router may send a token elsewhere over a difference in rounding.
    medians = [row[kept].median() for row, kept in zip(errors, is_real, strict=True)]
    return all(median < (_TOLERANCE if is_float32 else _TOLERANCE_16) for median in medians)
