"""What takes the place of Transformers' functions that build a causal mask."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from xpu_core_kernels._hf.lazy_mask import LazyMask
from xpu_core_kernels._hf.packing import layout
from xpu_core_kernels._ops.attention.packed.visibility import Visibility

CACHES = ("past_key_values", "cache")
#: Up to this length, a real mask takes too little memory to matter.
LONGEST_MASKED = 256
_KNOWN = ("config", "inputs_embeds", "attention_mask", "position_ids", "cache_position", *CACHES)


class _Current(threading.local):
    packed: tuple[layout.Layout, list[LazyMask]] | None = None


_current = _Current()


@contextlib.contextmanager
def laid_out(tokens: layout.Layout) -> Iterator[list[LazyMask]]:
    """Around a decoder's call on a packed row. Gives the masks that it has asked for."""
    masks: list[LazyMask] = []
    outer, _current.packed = _current.packed, (tokens, masks)
    try:
        yield masks
    finally:
        _current.packed = outer


def has_columns(value: object, length: int) -> bool:
    """Whether a mask or positions are absent, or have just one number for each token."""
    return value is None or (isinstance(value, Tensor) and value.shape[1:] == (length,))


def create_mask(stock: Callable[..., Any], is_sliding: bool, *args: Any, **kwargs: Any) -> Any:
    """A `LazyMask`, or what `stock` gives if that is small, or is no plain causal mask."""
    config, embeddings = kwargs.get("config"), kwargs.get("inputs_embeds")
    padding, positions = kwargs.get("attention_mask"), kwargs.get("position_ids")
    build = functools.partial(stock, *args, **kwargs)
    if args or config is None or embeddings is None or any(kwargs[name] is not None for name in kwargs.keys() - _KNOWN):
        return build()
    (batch, length), window = embeddings.shape[:2], getattr(config, "sliding_window", None) if is_sliding else None
    if not (has_columns(padding, length) and has_columns(positions, length)) or (is_sliding and not window):
        return build()
    dtype = torch.bool if config._attn_implementation == "sdpa" else embeddings.dtype
    if _current.packed:
        tokens, masks = _current.packed
    elif length > LONGEST_MASKED:
        may_be_packed = padding is None and all(kwargs.get(name) is None for name in CACHES)
        rows = layout.documents(batch, length, positions.cpu() if may_be_packed and positions is not None else None)
        tokens, masks = layout.in_rows(rows, None if padding is None else padding.cpu().bool().expand(batch, -1)), []
        if dtype == torch.bool and len(tokens.within(window).sequences) == batch:
            return build()  # which is no mask at all: PyTorch's causal kernel serves
    else:
        return build()
    ends, sequences, _ = tokens.within(window)
    visibility = Visibility(ends, sequences, embeddings.device)
    masks.append(LazyMask(embeddings, dtype, visibility, functools.partial(_dense, visibility, batch, dtype)))
    return masks[-1]


def _dense(visibility: Visibility, batch: int, dtype: torch.dtype) -> Tensor:
    """The mask that Transformers would have built: true where a key is seen, or a term to add to the scores."""
    tokens = torch.arange(len(visibility.ends), device=visibility.ends.device).view(batch, 1, -1, 1)
    seen = (tokens.mT <= tokens) & (tokens < visibility.ends.view(batch, 1, 1, -1))
    if dtype == torch.bool:
        return seen
    return torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, torch.finfo(dtype).min)
