"""Runs our `attention` over the fixed cache, in the place of the function that a model's attention layers ask for."""

import contextlib
import math
import sys
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from xpu_core_kernels._hf.generation.cache import FixedCache, FixedLayer
from xpu_core_kernels._hf.generation.obstacles import side_effects_of
from xpu_core_kernels._hf.leaves import leaf
from xpu_core_kernels._hf.proof.guards import is_constant
from xpu_core_kernels._hf.proof.purity import UnprovenError
from xpu_core_kernels._hf.wrappers import is_transformers_own
from xpu_core_kernels._lib import autocast
from xpu_core_kernels._lib.origins import is_pytorchs
from xpu_core_kernels._ops.attention.cached import MAX_HEAD_SIZE, attention

_UNUSED_TENSORS = ("position_ids", "cache_position")
"""Layers pass these on to every attention function, for the sake of those that handle packed batches."""
_lock = threading.RLock()


class CachedAttention:
    """Serves each attention call of a step that is plain attention over one layer of `cache`."""

    def __init__(self, cache: FixedCache) -> None:
        self._cache = cache
        self._layers = {id(layer.keys): layer for layer in cache.layers}
        self._caps: dict[object, list[float | None]] = {}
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
        caps = self._soft_caps(function, q.shape[3], sinks is not None, given) if is_plain else []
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

    def _soft_caps(self, function: Any, size: int, has_sinks: bool, options: dict[str, Any]) -> list[float | None]:
        """The soft caps with which our formula gives the results of `function`: one, or none if it is another formula.

        Most models have their own eager function, and some of those ignore the `softcap` that they are given.
        """
        key = function, size, has_sinks, *options.items()
        if key not in self._caps:
            is_stock = is_transformers_own(function) and is_pytorchs(torch.nn.functional.scaled_dot_product_attention)
            caps = dict.fromkeys([options.get("softcap"), None]) if is_stock else ()
            with torch._C.DisableTorchFunction(), torch.autocast("cpu", enabled=False):
                self._caps[key] = [
                    cap for cap in caps if _computes_our_formula(function, size, has_sinks, cap, options)
                ]
        return self._caps[key]


def _computes_our_formula(
    function: Any, size: int, has_sinks: bool, cap: float | None, options: dict[str, Any]
) -> bool:
    """Try `function` on the CPU, with two heads that share five tokens. It gets a module with no other settings."""
    generator, scale = torch.Generator().manual_seed(0), options.get("scaling") or size**-0.5
    numbers = torch.randn(12, size, generator=generator, dtype=torch.float64, device="cpu")
    q, keys, values = numbers[:2] * (3 / (scale * math.sqrt(size))), numbers[2:7], numbers[7:]
    sinks, mask = numbers[:2, 0] + 3, numbers.new_tensor([0, -math.inf, 0, 0, 0])
    scores = q @ keys.T * scale
    scores = (scores if cap is None else cap * torch.tanh(scores / cap)) + mask
    expected = (torch.cat([scores, sinks[:, None]], 1) if has_sinks else scores).softmax(1)[:, :5] @ values
    module = SimpleNamespace(num_key_value_groups=2, training=False, head_dim=size)
    if has_sinks:
        module.sinks, options = sinks, options | {"s_aux": sinks}
    try:
        operands = q[None, :, None], keys[None, None], values[None, None], mask[None, None, None]
        return torch.allclose(function(module, *operands, **options)[0][0, 0], expected, rtol=0, atol=1e-5)
    except (AttributeError, TypeError, ValueError, RuntimeError):  # It needs more than plain attention does.
        return False
