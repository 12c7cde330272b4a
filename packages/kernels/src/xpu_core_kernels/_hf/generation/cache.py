"""Gives a `DynamicCache` fixed addresses, which a recording needs.

Transformers appends to a layer's keys and values with `torch.cat`, so they move at every token. While a step is being
replayed, each attention layer of the cache is swapped for one that writes into a buffer with room to spare. The states
of recurrent layers already stay in place.
"""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from xpu_core_kernels._hf.leaves import leaf
from xpu_core_kernels._hf.proof.purity import UnprovenError
from xpu_core_kernels._ops.attention.append import append_to_cache

_HOME = "transformers.cache_utils"
_KNOWN_LAYERS = frozenset(
    """DynamicLayer DynamicSlidingWindowLayer LinearAttentionLayer LinearAttentionAndFullAttentionLayer
    LinearAttentionAndSlidingWindowAttentionLayer DummyLayer""".split()  # noqa: SIM905
)


def is_cache(value: object) -> bool:
    return any((cls.__module__, cls.__name__) == (_HOME, "Cache") for cls in type(value).__mro__)


def write(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, position: Tensor) -> None:
    append_to_cache(None, k, v, keys, values, position)


class FixedCache:
    """Holds the layers of `cache` at fixed addresses, from `reserve` until `release`."""

    def __init__(self, cache: Any, device: torch.device) -> None:
        if (type(cache).__module__, type(cache).__name__) != (_HOME, "DynamicCache"):
            raise UnprovenError(f"its cache is a {type(cache).__name__}")
        if cache.offloading:
            raise UnprovenError("its cache is offloaded")
        for layer in cache.layers:
            is_known = type(layer).__module__ == _HOME and type(layer).__name__ in _KNOWN_LAYERS
            if not is_known or getattr(layer, "record_past", False):
                raise UnprovenError(f"its cache has a {type(layer).__name__}")
        self.cache = cache
        self._dynamic = {index: layer for index, layer in enumerate(cache.layers) if _has_keys(layer)}
        lengths = {layer.get_seq_length() for layer in self._dynamic.values()}
        if len(lengths) > 1:
            raise UnprovenError("the layers of its cache have different lengths")
        #: The number of tokens in the cache. On the device, `position` has it for the step that is running.
        self.length: int = max(lengths, default=0)
        self.position = torch.zeros(1, dtype=torch.int64, device=device)
        self.capacity = 0
        self.is_in_step = False
        self.layers: list[FixedLayer] = []
        self.bytes_per_token = sum(
            (layer.keys.nbytes + layer.values.nbytes) // layer.keys.shape[-2] for layer in self._dynamic.values()
        )
        self.recurrent_states: list[Tensor] = [
            tensor for layer in cache.layers for tensor in _tensors_in(layer, device) if tensor is not None
        ]

    def reserve(self, capacity: int, longest: int) -> None:
        """Move into buffers for `capacity` tokens, one layer at a time. No text will be longer than `longest`."""
        self.release()
        self.capacity = capacity
        for index, dynamic in self._dynamic.items():
            stock: Any = type(dynamic)
            fixed: Any = object.__new__(_fixed_class(stock))
            vars(fixed).update(vars(dynamic))
            fixed.allocate(self, longest)
            dynamic.keys = dynamic.values = None
            self.cache.layers[index] = fixed
            self.layers.append(fixed)

    def release(self) -> None:
        """Put Transformers' own layers back, with all that has been written."""
        for (index, dynamic), fixed in zip(self._dynamic.items(), self.layers, strict=False):
            self.cache.layers[index] = fixed.exported_to(dynamic)
        self.layers = []

    def mark_empty_slots(self) -> None:
        """Fill them with large values, so that attention which fails to mask them gives a plainly wrong result."""
        for layer in self.layers:
            layer.values[:, :, self.length :] = 100

    def read_only_copy(self) -> Any:
        """A `DynamicCache` with the same keys and values, which one step can use without copying them all."""
        cache = copy.copy(self.cache)
        cache.layers = list(cache.layers)
        for (index, dynamic), fixed in zip(self._dynamic.items(), self.layers, strict=True):
            layer = cache.layers[index] = fixed.exported_to(copy.copy(dynamic))
            layer.update = functools.partial(_update_a_copy, copy.copy(layer))
        return cache

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """Meanwhile the cache gives its length as a tensor, since a Python number would be frozen in the recording."""
        for layer in self.layers:
            layer.is_written = False
        self.is_in_step = True
        unused = [layer for layer in self.cache.layers if not getattr(layer, "is_compileable", True)]
        for layer in unused:  # Such as those that share another's keys. The cache is compileable only if all are.
            layer.is_compileable = True
        try:
            yield
        finally:
            self.is_in_step = False
            for layer in unused:
                del layer.is_compileable


class FixedLayer:
    """Overrides the keys and values of one of Transformers' cache layers.

    Token `p` lives in slot `p % slots`. A layer with a sliding window has only that many slots, and reuses them.
    """

    keys: Tensor
    values: Tensor
    is_written = False

    def allocate(self, owner: FixedCache, longest: int) -> None:
        self.owner = owner
        window = getattr(self, "sliding_window", None)
        #: The sliding window, if the text can outgrow it.
        self.window: int | None = window if window is not None and window < longest else None
        self.slots = min(owner.capacity, self.window or owner.capacity)
        for name in ("keys", "values"):
            old = getattr(self, name)
            new = old.new_zeros((*old.shape[:2], self.slots, old.shape[3]))
            if owner.length <= self.slots:
                new[:, :, owner.length - old.shape[2] : owner.length] = old
            else:
                new[:, :, self._last_slots(old.shape[2])] = old
            setattr(self, name, new)

    def exported_to(self, dynamic: Any) -> Any:
        length = self.owner.length
        kept = min(length, getattr(self, "sliding_window", length + 1) - 1)
        slots = slice(length - kept, length) if length <= self.slots else self._last_slots(kept)
        dynamic.keys, dynamic.values = self.keys[:, :, slots], self.values[:, :, slots]
        if hasattr(self, "sliding_window"):
            dynamic.cumulative_length = length
        return dynamic

    def _last_slots(self, count: int) -> Tensor:
        return torch.arange(self.owner.length - count, self.owner.length, device=self.keys.device) % self.slots

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self.is_written or key_states.shape[2] != 1:
            raise UnprovenError("its step adds more than one token to a layer of the cache")
        self.is_written = True
        k, v = key_states.to(self.keys.dtype), value_states.to(self.values.dtype)
        leaf(write)(k, v, self.keys, self.values, self.owner.position)
        return self.keys, self.values

    @property
    def is_compileable(self) -> bool:
        """Transformers builds a complete mask, and reads no value on the host, for a cache that says True."""
        return self.owner.is_in_step

    def get_seq_length(self) -> Any:
        return self.owner.position[0] + int(self.is_written) if self.owner.is_in_step else self.owner.length

    def get_mask_sizes(self, *args: Any) -> tuple[int, int]:
        """Every layer's mask has one column for each position, from the first token on."""
        return self.owner.capacity, 0


@functools.cache
def _fixed_class(dynamic: type) -> type:
    return type(dynamic.__name__, (FixedLayer, dynamic), {})


def _has_keys(layer: Any) -> bool:
    keys = getattr(layer, "keys", None)
    if keys is None or not keys.numel():
        return False
    if keys.ndim != 4 or layer.values.shape[:3] != keys.shape[:3]:
        raise UnprovenError("its cache has keys or values of an unusual shape")
    return True


def _tensors_in(layer: Any, device: torch.device) -> list[Tensor]:
    """The states of a recurrent layer, and its count of tokens."""
    if not hasattr(layer, "conv_states"):
        return []
    held = [value for name, value in vars(layer).items() if name not in ("keys", "values", "_sliding_window_tensor")]
    flat = [each for value in held for each in (value.values() if isinstance(value, dict) else [value])]
    return [each for each in flat if isinstance(each, Tensor) and each.device == device]


def _update_a_copy(layer: Any, *args: Any, **kwargs: Any) -> Any:
    return copy.copy(layer).update(*args, **kwargs)
