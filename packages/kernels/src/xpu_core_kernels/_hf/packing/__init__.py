"""Padded and packed batches, in memory linear in their length and with no work on tokens that nothing needs.

A decoder's own `forward` runs, with its functions that build masks replaced by `masks.create_mask`. That alone changes
no result. Where a caller has said, with `only_labelled`, that it reads the hidden states of labelled tokens and no
others, `shortening.py` also gives the decoder a shorter batch: one row with the tokens that `layout.pack` keeps.
"""

import contextlib
import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from xpu_core_kernels._hf.packing import masks
from xpu_core_kernels._hf.packing.shortening import run_shortened
from xpu_core_kernels._hf.substitution import Forward, mask_bindings, names_in, shared_copy
from xpu_core_kernels._hf.walk import modules_in
from xpu_core_kernels._hf.wrappers import is_compiled, replaces
from xpu_core_kernels._lib.capture import is_capturing
from xpu_core_kernels._lib.origins import home_of

_FULL, _SLIDING = "create_causal_mask", "create_sliding_window_causal_mask"


class _Request(NamedTuple):
    model: nn.Module
    input_ids: Tensor
    labels: Tensor


class _Current(threading.local):
    request: _Request | None = None


_current = _Current()
_listeners: weakref.WeakKeyDictionary[nn.Module, Callable[[str], None]] = weakref.WeakKeyDictionary()


def report_to(decoder: nn.Module, listener: Callable[[str], None]) -> None:
    """Call `listener` with a phrase on each later batch of which the decoder could have left tokens out."""
    _listeners[decoder] = listener


@contextlib.contextmanager
def only_labelled(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
    """Around a call of a language model, of whose results only the loss of each labelled token is read."""
    ids, labels = args[0] if args else kwargs.get("input_ids"), kwargs.get("shift_labels")
    labels = kwargs.get("labels") if labels is None else labels
    outer, _current.request = _current.request, None
    if isinstance(ids, Tensor) and isinstance(labels, Tensor) and ids.ndim == 2 and labels.shape == ids.shape:
        _current.request = _Request(model, ids, labels)
    try:
        yield
    finally:
        _current.request = outer


def decoder_forward(original: Forward, otherwise: Forward) -> Forward | None:
    """A decoder's `forward` with lazy masks, or None if it builds others than causal ones.

    `otherwise` runs under `torch.compile`, and for every call that has nothing to gain.
    """
    names = sorted(name for name in names_in(original) if name.startswith("create_") and name.endswith("_mask"))
    if not names or not {*names} <= {_FULL, _SLIDING} or (assumed := mask_bindings(original, names)) is None:
        return None
    scope = inspect.unwrap(original).__globals__
    lazy = shared_copy(original, {name: _creator(scope[name], name == _SLIDING) for name in names}, assumed)
    return lazy and _decoder_forward(original, otherwise, lazy)


@functools.cache
def _creator(stock: Forward, is_sliding: bool) -> Forward:
    return functools.partial(masks.create_mask, stock, is_sliding)


@functools.cache
def _decoder_forward(original: Forward, otherwise: Forward, lazy: Any) -> Forward:
    parameters = list(inspect.signature(original).parameters)[1:]

    @replaces(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return otherwise(self, *args, **kwargs)
        given, request = dict(zip(parameters, args, strict=False)) | kwargs, _current.request
        tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
        if request and not (request.input_ids is tokens and getattr(request.model, "base_model", None) is self):
            request = None
        is_long = isinstance(tokens, Tensor) and tokens.ndim > 1 and tokens.shape[1] > masks.LONGEST_MASKED
        if not ((request or is_long) and _can_be_lazy(self.config, given) and lazy.is_current()):
            return otherwise(self, *args, **kwargs)
        if any(map(is_compiled, modules := modules_in(self))):  # A graph cannot take a lazy mask.
            return otherwise(self, *args, **kwargs)
        if request:
            output, how = run_shortened(functools.partial(lazy, self), request.model, modules, given, request.labels)
            if how and (listener := _listeners.get(self)):
                listener(how)
            if output is not None:
                return output
        return lazy(self, *args, **kwargs)

    return forward


def _can_be_lazy(config: Any, given: dict[str, Any]) -> bool:
    if any(given.get(name) is not None for name in masks.CACHES) or not getattr(config, "is_causal", True):
        return False
    if given.get("output_attentions") or config.output_attentions or given.get("is_causal") is False:
        return False
    tensors = [value for value in given.values() if isinstance(value, Tensor)]
    if not all(type(each) is Tensor and not each.is_meta and not is_capturing(each) for each in tensors):
        return False
    if torch._C._are_functorch_transforms_active() or torch._C._is_tracing():
        return False
    name, registry = config._attn_implementation, sys.modules["transformers.masking_utils"].ALL_MASK_ATTENTION_FUNCTIONS
    return name in ("sdpa", "eager") and home_of(registry[name]).startswith("transformers.")
