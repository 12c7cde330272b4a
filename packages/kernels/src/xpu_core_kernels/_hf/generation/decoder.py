"""Computes the logits for each new token of one `generate` call: by replay where it can, and else by `forward`."""

import contextlib
import gc
import math
import threading
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from xpu_core_kernels._hf.generation.cache import FixedCache, is_cache
from xpu_core_kernels._hf.generation.step import MASK, RecordedStep
from xpu_core_kernels._hf.proof.purity import UnprovenError

GENERATOR_LOCK = threading.RLock()
"""A recording takes over the device's random generator, so no other thread may record or sample meanwhile."""
_SPARE_MEMORY = 0.08
"""Empty slots of the cache may take this share of the memory that the weights and the filled slots take."""
_FEWEST_SPARE_TOKENS, _USUAL_SPARE_TOKENS = 64, 1024


class Decoder:
    """Each call of `generate` makes its own, so nothing that has changed since the last call can be replayed stale."""

    def __init__(self, model: Any, steps: int, uses_attention: bool, returns_cache: bool) -> None:
        self._model, self._steps_left = model, steps
        self._uses_attention, self._returns_cache = uses_attention, returns_cache
        self._positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or math.inf
        self._cache: FixedCache | None = None
        self._step: RecordedStep | None = None
        #: What the user is told of this call.
        self.summary = "ended at its first token"
        #: Why the rest of the call runs Transformers' own steps.
        self.obstacle: str | None = None

    def try_ahead(self, inputs: dict[str, Any]) -> Tensor | None:
        """Start the next step, if that is cheap and `take_back` can undo it. Returns its logits, or else None."""
        if self._step is None or self._cache is None or not self._step.accepts(inputs):
            return None
        if self._cache.length >= self._positions:  # If the text has ended, this step would index past the embeddings.
            return None
        if self._returns_cache and self._cache.recurrent_states:
            return None
        self._steps_left -= 1
        return self._step(inputs)

    def take_back(self) -> None:
        if self._cache is not None:
            self._cache.length -= 1

    def replay(self, inputs: dict[str, Any]) -> Tensor | None:
        """The next logits, after recording the step if need be. None means that the caller must run `forward`."""
        if self.obstacle is not None:
            return None
        if self._step is None or not self._step.accepts(inputs):
            try:
                self._step = self._record(inputs)
            except UnprovenError as error:
                self.obstacle = str(error)
                self.close()
                return None
            self.summary = f"replayed its step, {self._step.summary}"
        self._steps_left -= 1
        return self._step(inputs)

    def close(self) -> None:
        """Free the recording, and leave the cache as Transformers would have."""
        if self._step is not None:
            self._step.close()
        if self._cache is not None:
            self._cache.release()
        self._step = self._cache = None

    def _record(self, inputs: dict[str, Any]) -> RecordedStep:
        if self._cache is not None and self._cache.length < self._cache.capacity:
            raise UnprovenError("the inputs of its step change in shape or kind")
        self.close()
        caches = [each for each in inputs.values() if is_cache(each)]
        tokens = inputs.get("input_ids")
        if len(caches) != 1 or tokens is None or tokens.shape[1:] != (1,):
            raise UnprovenError("its step does not take one token and one of Transformers' caches")
        cache = self._cache = FixedCache(caches[0], tokens.device)
        if not cache.bytes_per_token and isinstance(mask := inputs.get(MASK), Tensor):
            cache.length = mask.shape[-1] - 1  # All its layers are recurrent.
        cache.reserve(self._capacity(cache), cache.length + self._steps_left)
        with GENERATOR_LOCK, _without_garbage_collection():
            return RecordedStep(self._model, inputs, cache, self._uses_attention)

    def _capacity(self, cache: FixedCache) -> int:
        weights = sum(each.nbytes for each in self._model.parameters())
        affordable = int(_SPARE_MEMORY * (weights / max(cache.bytes_per_token, 1) + cache.length))
        spare = max(_FEWEST_SPARE_TOKENS, min(affordable, max(_USUAL_SPARE_TOKENS, cache.length)))
        # Triton builds a kernel anew for sizes that are not multiples of 16.
        return -(-(cache.length + min(spare, self._steps_left)) // 16) * 16


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A trace makes thousands of objects and no cycles. They would set off full collections of 200 ms each."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
