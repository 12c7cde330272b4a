"""Turns one call of a model's `forward` into a recording: trace it, fuse it, check it, and record it."""

import contextlib
import math
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import xpu_core
from xpu_core_kernels._hf.generation.attention import CachedAttention
from xpu_core_kernels._hf.generation.cache import FixedCache, write
from xpu_core_kernels._hf.generation.fusion import fused
from xpu_core_kernels._hf.generation.graph import Graph, Tracer
from xpu_core_kernels._hf.proof.guards import is_constant
from xpu_core_kernels._hf.proof.purity import UnprovenError

MASK = "attention_mask"
_checked: weakref.WeakKeyDictionary[nn.Module, set[object]] = weakref.WeakKeyDictionary()
"""For each model, the kinds of step that have given Transformers' own logits, and whose recording was verified."""


class RecordedStep:
    """A model's step for inputs like `inputs`, over the buffers that `cache` has now.

    Raises:
        UnprovenError: The step cannot be replayed. The cache and the random generator are as they were.
    """

    def __init__(self, model: Any, inputs: dict[str, Any], cache: FixedCache, uses_attention: bool) -> None:
        self._model, self._cache = model, cache
        self._attention = CachedAttention(cache) if uses_attention else None
        self._inputs = {name: self._buffer_for(name, value) for name, value in inputs.items()}
        self._state = [cache.position, *cache.recurrent_states]
        self._load(inputs)
        try:
            step, graph = self._traced()
            kind = _kind_of(graph, inputs)
            is_new = kind not in _checked.setdefault(model, set())
            if is_new:
                self._compare(step, graph, inputs)
        except (UnprovenError, xpu_core.CheckError):
            raise
        except Exception as error:  # If it is the model's own fault, Transformers' step raises it again.
            raise UnprovenError(f"its step fails with a fixed cache ({type(error).__name__}: {error})") from error
        self._replay = xpu_core.record(step, state=self._state, verify=is_new or graph is None)
        if problem := self._replay.problem:
            # The graph may hold a size that was read from the device, so it cannot stand in either.
            self._replay.close()
            raise UnprovenError(f"its step could not be recorded: {problem.rstrip('.')}")
        _checked[model].add(kind)
        served = len(self._attention.served) if self._attention else 0
        self.summary = f"with our attention in {served} of {len(cache.layers)} layers"
        if graph is None:
            self.summary += ", and unfused because the model launches kernels of its own"

    def accepts(self, inputs: dict[str, Any]) -> bool:
        if inputs.keys() != self._inputs.keys() or self._cache.length >= self._cache.capacity:
            return False
        for name, value in inputs.items():
            recorded = self._inputs[name]
            if isinstance(recorded, Tensor) and isinstance(value, Tensor):
                is_same = self._filled_part(name, recorded).shape == value.shape
            else:
                is_same = _is_same(value, recorded)
            if not is_same:
                return False
        return True

    def __call__(self, inputs: dict[str, Any]) -> Tensor:
        """The logits. The next call overwrites them."""
        self._load(inputs)
        logits: Tensor = self._replay()
        self._cache.length += 1
        return logits

    def close(self) -> None:
        self._replay.close()

    def _buffer_for(self, name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if name != MASK:
            return torch.empty_like(value)
        if value.ndim != 2 or value.shape[1] != self._cache.length + 1:
            raise UnprovenError("its attention mask does not have one column for each token")
        return value.new_zeros((len(value), self._cache.capacity))

    def _filled_part(self, name: str, buffer: Tensor) -> Tensor:
        return buffer[:, : self._cache.length + 1] if name == MASK else buffer

    def _load(self, inputs: dict[str, Any]) -> None:
        self._cache.position.fill_(self._cache.length)
        for name, value in inputs.items():
            if isinstance(value, Tensor):
                self._filled_part(name, self._inputs[name]).copy_(value)

    def _forward(self) -> Tensor:
        with self._cache.in_step(), self._attention.installed() if self._attention else contextlib.nullcontext():
            logits: Tensor = self._model(**self._inputs, return_dict=True).logits
        return logits

    def _traced(self) -> tuple[Callable[[], Tensor], Graph | None]:
        """The function to record. It is the fused graph, or the model's own code if the trace is incomplete."""
        cache, device = self._cache, self._cache.position.device
        buffers = [each for layer in cache.layers for each in (layer.keys, layer.values)]
        inputs = [each for each in self._inputs.values() if isinstance(each, Tensor)]
        tracer = Tracer(device.type, [*inputs, *buffers, *self._state], skipped=write)
        with _restoring(self._state), _refusing_randomness(device), _refusing_changes(self._model, cache):
            try:
                with tracer.running():
                    logits = self._forward()
                graph = tracer.finish(logits)
            finally:
                for tensor, old in tracer.overwritten:
                    tensor.copy_(old)
        known = set(map(id, self._state))
        self._state += [tensor for tensor, _ in tracer.overwritten if id(tensor) not in known]
        served = self._attention.served if self._attention else set()
        if any(layer.window and layer not in served for layer in cache.layers):
            raise UnprovenError("it has a sliding window, and does not use our attention")
        # Its own attention sees the empty slots too. GPT-Neo's, for one, would count its window from the last of them.
        if len(served) < len(cache.layers) and not getattr(self._model, "_can_compile_fullgraph", False):
            raise UnprovenError("it has attention of its own, and does not declare that a static cache suits that")
        if graph is None:
            return self._forward, None
        graph = fused(graph)
        return graph.as_function(), graph

    def _compare(self, step: Callable[[], Tensor], graph: Graph | None, inputs: dict[str, Any]) -> None:
        """Compare with Transformers' own step, which shows if a model takes a buffer's size for the text's length."""
        self._cache.mark_empty_slots()
        copy = self._cache.read_only_copy()
        plain_inputs = {name: copy if value is self._cache.cache else value for name, value in inputs.items()}
        with _restoring(self._state):
            ours = step().float()
        with _restoring(self._state):
            theirs = self._model(**plain_inputs, return_dict=True).logits
        # Models mask some logits with huge negative numbers, which would hide an error in the others.
        counted = theirs > -1e4
        error = ((ours - theirs).where(counted, 0).norm() / theirs.float().where(counted, 0).norm()).nan_to_num(
            math.inf
        )
        if not error <= _tolerance(self._model, {theirs.dtype, *_dtypes_in(graph)}):
            raise UnprovenError(f"with a fixed cache its logits differ from Transformers' by {error:.2%}")


def _kind_of(graph: Graph | None, inputs: dict[str, Any]) -> object:
    """Steps of one kind make the same calls with the same kernels. Their weights and lengths may differ."""
    shapes = [(name, value.shape[:-1], value.device) for name, value in inputs.items() if isinstance(value, Tensor)]
    return *shapes, _dtypes_in(graph), graph and tuple(node.name for node in graph.nodes)


def _dtypes_in(graph: Graph | None) -> frozenset[torch.dtype]:
    values = [value for node in graph.nodes for value in node.outputs] if graph else []
    return frozenset(value.dtype for value in values if value.dtype.is_floating_point)


def _tolerance(model: Any, dtypes: set[torch.dtype]) -> float:
    """Rounding errors add up over the layers. A wrong position or mask changes the logits by far more than this."""
    if getattr(model, "is_quantized", False) or torch.get_float32_matmul_precision() != "highest":
        dtypes = dtypes | {torch.bfloat16}
    return 1.5 * math.sqrt(max(torch.finfo(dtype).eps for dtype in dtypes if dtype.itemsize > 1))


@contextlib.contextmanager
def _restoring(state: list[Tensor]) -> Iterator[None]:
    saved = [each.clone() for each in state]
    try:
        yield
    finally:
        for tensor, old in zip(state, saved, strict=True):
            tensor.copy_(old)


@contextlib.contextmanager
def _refusing_randomness(device: torch.device) -> Iterator[None]:
    """A random number that depends on no input would be frozen in the graph as a constant."""
    generator: Any = torch if device.type == "cpu" else torch.get_device_module(device)
    where = () if device.type == "cpu" else (device,)
    before = generator.get_rng_state(*where)
    try:
        yield
        if not torch.equal(before, generator.get_rng_state(*where)):
            raise UnprovenError("its step draws random numbers, as dropout does in training mode")
    except UnprovenError:
        generator.set_rng_state(before, *where)
        raise


@contextlib.contextmanager
def _refusing_changes(model: nn.Module, cache: FixedCache) -> Iterator[None]:
    """A step that assigns an attribute, such as a counter, cannot be replayed. Its assignments are undone."""
    holders = [cache.cache, *(each for each in cache.cache.layers if each not in cache.layers)]
    tables = [vars(each) for each in holders]
    tables += [table for module in model.modules() for table in (vars(module), module._buffers)]
    before = [each.copy() for each in tables]
    try:
        yield
    finally:
        changed = []
        for table, old in zip(tables, before, strict=True):
            if len(table) != len(old) or not all(map(operator.is_, table.values(), old.values())):
                changed += [name for name in table if name not in old or not _is_same(table[name], old[name])]
                table.update(old)
    if changed:
        raise UnprovenError(f"its step assigns the attribute {changed[0]}")


def _is_same(new: object, old: object) -> bool:
    return new is old or (is_constant(new) and is_constant(old) and new == old)
