"""Runs our `attention` over the fixed cache, in the place of the function that a model's attention layers ask for."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from xpu_core_kernels._hf.attention_functions import Trials
from xpu_core_kernels._hf.generation.cache import FixedCache, FixedLayer
from xpu_core_kernels._hf.generation.obstacles import side_effects_of
from xpu_core_kernels._hf.leaves import leaf
from xpu_core_kernels._hf.proof.guards import is_constant
from xpu_core_kernels._hf.proof.purity import UnprovenError
from xpu_core_kernels._lib import autocast
from xpu_core_kernels._ops.attention.cached import MAX_HEAD_SIZE, attention

_UNUSED_TENSORS = ("position_ids", "cache_position")
"""Layers pass these on to every attention function, for the sake of those that handle packed batches."""
_lock = threading.RLock()


class CachedAttention:
    """Serves each attention call of a step that is plain attention over one layer of `cache`."""

    def __init__(self, cache: FixedCache) -> None:
        self._cache = cache
        self._layers = {id(layer.keys): layer for layer in cache.layers}
        self._trials = Trials()
        self._masks: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        #: The layers of the cache that our op has read.
        self.served: set[FixedLayer] = set()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Layers look their function up with `AttentionInterface.get_interface`. Other threads get the usual one."""
        registry = sys.modules["transformers.modeling_utils"].AttentionInterface
        thread = threading.get_ident()

        def get_interface(*args: Any, **kwargs: Any) -> Any:
            function = stock(*args, **kwargs)
            if threading.get_ident() != thread:
                return function
            return lambda *args, **kwargs: self._attend(function, *args, **kwargs)

        with _lock:
            stock = registry.get_interface
            with mock.patch.object(registry, "get_interface", get_interface):
                try:
                    yield
                finally:
                    self._masks.clear()

    def _attend(self, function: Callable[..., Any], module: Any, *args: Any, **options: Any) -> Any:
        given = dict(zip(("query", "key", "value", "attention_mask"), args, strict=False)) | options
        q, keys, values, mask = (given.pop(name, None) for name in ("query", "key", "value", "attention_mask"))
        layer, sinks = self._layers.get(id(keys)), given.pop("s_aux", None)
        given = {name: value for name, value in given.items() if name not in _UNUSED_TENSORS}
        is_plain = (
            layer is not None
            and values is layer.values
            and len(args) <= 4
            and q.shape[2] == 1
            and max(q.shape[3], values.shape[3]) <= MAX_HEAD_SIZE
            and (q.dtype == keys.dtype == values.dtype or autocast.is_on(q))
            and not given.get("dropout")
            and all(map(is_constant, given.values()))
            and (mask is None or (isinstance(mask, Tensor) and mask.shape[1:] == (1, 1, self._cache.capacity)))
        )
        caps = self._trials.soft_caps(function, q.shape[3], sinks is not None, given) if is_plain else []
        if layer is None or not caps:
            if effects := side_effects_of(function):
                raise UnprovenError(f"its attention function {effects}")
            return function(module, *args, **options)
        self.served.add(layer)
        mask = None if mask is None else self._by_slot(mask, layer.slots)
        settings = {"scale": given.get("scaling"), "window": layer.window, "softcap": caps[0], "sinks": sinks}
        output = leaf(attention)(q, keys, values, self._cache.position, mask=mask, **settings)
        return output.transpose(1, 2).contiguous(), None

    def _by_slot(self, mask: Tensor, slots: int) -> Tensor:
        """Transformers' mask has a column for each position. Ours is boolean, and has one for each slot."""
        if (id(mask), slots) not in self._masks:
            allowed = (mask if mask.dtype == torch.bool else mask == 0)[:, 0, 0]
            if slots < allowed.shape[1]:
                position = self._cache.position
                ages = (position - torch.arange(slots, device=mask.device)) % slots
                allowed = allowed.index_select(1, (position - ages).clamp(min=0))
            batch = len(self._cache.layers[0].keys)
            self._masks[id(mask), slots] = mask, allowed.expand(batch, -1).contiguous()
        return self._masks[id(mask), slots][1]
