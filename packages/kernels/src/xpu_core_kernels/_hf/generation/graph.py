"""One decoding step as a list of calls, which can be rewritten and run again without the model's Python.

`Tracer` runs the real step and notes each PyTorch function and each fused op (see `leaves.py`) that it calls. The
model's Python decides nothing in a later step that it did not decide in this one, provided that it has read no tensor's
value and kept no tensor. `Tracer.finish` checks both.
"""

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from xpu_core_kernels._hf.leaves import LEAVES, tracing
from xpu_core_kernels._hf.proof.purity import UnprovenError

_METADATA = frozenset(
    """__get__ __len__ __hash__ size dim numel nelement ndimension stride storage_offset element_size is_contiguous
    is_floating_point is_complex is_inference get_device type result_type requires_grad_""".split()  # noqa: SIM905
)
"""Calls whose answer does not depend on a tensor's values."""
_IN_PLACE = frozenset(
    f"__{name}__" for name in ("set", "setitem", "iadd", "isub", "imul", "itruediv", "idiv", "iand", "ior", "ixor")
)
# A kernel that PyTorch does not see, such as one of FLA's, shows itself in two ways. Its launch asks for addresses, or
# it fills a tensor that was allocated empty.
_ADDRESSES = frozenset({"data_ptr", "untyped_storage"})
_ALLOCATIONS = frozenset({"empty", "empty_like", "empty_strided", "new_empty"})
_ATOMS = frozenset({int, float, bool, str, type(None), torch.dtype})
_LARGEST_FOLDED = 1 << 16


class Value:
    """A tensor in the trace."""

    __slots__ = ("base", "dtype", "is_external", "is_mutated", "shape", "tensor", "varies")

    def __init__(self, like: Tensor, *, is_external: bool, varies: bool) -> None:
        self.shape, self.dtype = like.shape, like.dtype
        #: Whether it existed before the step.
        self.is_external = is_external
        #: Whether its contents may differ from step to step.
        self.varies = varies
        #: The tensor itself, if no step has to compute it again.
        self.tensor: Tensor | None = None
        #: The value that owns its memory, if it is a view.
        self.base: Value | None = None
        self.is_mutated = False

    @property
    def owner(self) -> "Value":
        return self.base or self


class Node:
    """One call. Its arguments have a `Value` in the place of each tensor."""

    __slots__ = ("args", "autocast", "function", "has_effect", "inputs", "kwargs", "name", "outputs")

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], inputs: list[Value]) -> None:
        self.function, self.name, self.args, self.kwargs = function, _name_of(function), args, kwargs
        #: The values among the arguments.
        self.inputs = inputs
        self.outputs: list[Value] = []
        self.has_effect = False
        self.autocast: torch.dtype | None = None

    @staticmethod
    def calling(function: Callable[..., Any], *args: Any, **kwargs: Any) -> "Node":
        """Values must be arguments themselves here, and not inside one."""
        return Node(function, args, kwargs, [each for each in (*args, *kwargs.values()) if type(each) is Value])

    def runner(self) -> Callable[[Callable[[Value], Tensor]], Any]:
        """A function that makes the call, given one that finds each value's tensor."""
        function, args, kwargs = self.function, self.args, self.kwargs
        if len(self.inputs) > sum(type(each) is Value for each in (*args, *kwargs.values())):
            return lambda load: function(*_map(args, Value, load), **_map(kwargs, Value, load))
        return lambda load: function(
            *[load(each) if type(each) is Value else each for each in args],
            **{name: load(each) if type(each) is Value else each for name, each in kwargs.items()},
        )


class Graph(NamedTuple):
    nodes: list[Node]
    result: Value
    device_type: str

    def pruned(self) -> "Graph":
        """Without the calls that compute a constant, or something that nothing uses."""
        needed, kept = {self.result}, []
        for node in reversed(self.nodes):
            if node.has_effect or not needed.isdisjoint(node.outputs):
                kept.append(node)
                needed.update([each for each in node.inputs if each.tensor is None])
        return self._replace(nodes=kept[::-1])

    def as_function(self) -> Callable[[], Tensor]:
        last_use = {value: node for node in self.nodes for value in node.inputs if value.tensor is None}
        last_use.pop(self.result, None)
        plan = [
            (node, node.runner(), {each for each in node.inputs if last_use.get(each) is node}) for node in self.nodes
        ]

        def run() -> Tensor:
            computed: dict[Value, Tensor] = {}

            def load(value: Value) -> Tensor:
                return computed[value] if value.tensor is None else value.tensor

            with self._autocast(None):
                for node, call, finished in plan:
                    with self._autocast(node.autocast) if node.autocast else _NOTHING:
                        result = call(load)
                    if node.outputs:
                        computed.update(zip(node.outputs, _tensors_in(result), strict=True))
                    for value in finished:
                        del computed[value]
            return load(self.result)

        return run

    def _autocast(self, dtype: torch.dtype | None) -> Any:
        # A cached cast would be made outside the recording, and freed while that still reads it.
        return torch.autocast(self.device_type, dtype, enabled=dtype is not None, cache_enabled=False)


_NOTHING = contextlib.nullcontext()


class Tracer(TorchFunctionMode):
    """Traces one step.

    Args:
        device_type: The model's, for autocast.
        varying: The tensors whose contents change between steps: the inputs and the cache.
        skipped: A function with no result, whose calls are only noted. That saves building its kernel.
    """

    def __init__(self, device_type: str, varying: Iterable[Tensor], skipped: Callable[..., None]) -> None:
        super().__init__()
        self._device_type, self._skipped = device_type, skipped
        self._nodes: list[Node] = []
        self._values: dict[int, tuple[weakref.ref[Tensor], Value]] = {}
        self._externals: list[Value] = []
        self._host_reads: list[Node] = []
        self._results: dict[object, Any] = {}
        self._is_complete = True
        #: Each tensor from before the step that it has changed in place, with a copy of the old contents.
        self.overwritten: list[tuple[Tensor, Tensor]] = []
        for tensor in varying:
            self._value_of(tensor).varies = True

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        tracing.is_on = True
        try:
            with self:
                yield
        finally:
            tracing.is_on = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_of(func), kwargs or {}
        if name in _METADATA:
            result = func(*args, **kwargs)
            if not isinstance(result, Tensor) or result is args[0]:
                return result
        tracing.is_on = False
        try:
            return self._traced(func, name, args, kwargs)
        finally:
            tracing.is_on = True

    def _traced(self, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        given: list[Tensor] = []
        inputs: list[Value] = []

        def note(tensor: Tensor) -> Value:
            given.append(tensor)
            inputs.append(value := self._value_of(tensor))
            return value

        node = Node(function, _map(args, Tensor, note), _map(kwargs, Tensor, note) if kwargs else {}, inputs)
        if torch.is_autocast_enabled(self._device_type):
            node.autocast = torch.get_autocast_dtype(self._device_type)
        varies = name in _ALLOCATIONS or any(each.varies for each in inputs)
        if varies and (function in LEAVES or function is torch._C._nn.linear):
            return self._stand_in(node, given, args, kwargs)
        written = _written_by(function, name, args, kwargs)
        for tensor in written:
            self._note_mutation(self._value_of(tensor).owner)
        result = function(*args, **kwargs)
        outputs = _tensors_in(result)
        if not (given or outputs) or (given and result is given[0] and not written):
            return result  # It has nothing to do with tensors, or is a cast or the like that changes nothing.
        if name in _ADDRESSES:
            self._is_complete = False
        elif not outputs and result is not None:
            self._host_reads.append(node)
        node.has_effect = bool(written) or result is None
        if not (written and any(result is each for each in written)):
            owners = {_address(tensor): value.owner for tensor, value in zip(given, inputs, strict=True)}
            self._add_outputs(node, outputs, owners, varies)
        self._nodes.append(node)
        return result

    def _stand_in(self, node: Node, given: list[Tensor], args: Any, kwargs: Any) -> Any:
        """Trace a costly call. The trace needs only the result's layout, so each layer gets a copy of the first's."""
        result = None
        if node.function is not self._skipped:
            words = [each for each in (*args, *kwargs.values()) if type(each) is str]
            layouts = [(each.shape, each.dtype) for each in node.inputs]
            key = node.function, node.autocast, given[0].stride(), *words, *layouts
            if key not in self._results:
                self._results[key] = node.function(*args, **kwargs)
            result = _map(self._results[key], Tensor, Tensor.clone)
        node.has_effect = result is None
        self._add_outputs(node, _tensors_in(result), {}, varies=True)
        self._nodes.append(node)
        return result

    def _add_outputs(self, node: Node, outputs: list[Tensor], owners: dict[int, Value], varies: bool) -> None:
        for tensor in outputs:
            value = Value(tensor, is_external=False, varies=varies)
            value.base = owners.get(_address(tensor)) if owners and tensor.numel() else None
            is_view_of_weight = value.base is not None and value.base.is_external
            if not varies and (is_view_of_weight or tensor.numel() <= _LARGEST_FOLDED):
                value.tensor = tensor
            node.outputs.append(value)
            self._values[id(tensor)] = weakref.ref(tensor), value

    def _value_of(self, tensor: Tensor) -> Value:
        known = self._values.get(id(tensor))
        if known is not None and known[0]() is tensor:
            return known[1]
        value = Value(tensor, is_external=True, varies=False)
        value.tensor = tensor
        self._externals.append(value)
        self._values[id(tensor)] = weakref.ref(tensor), value
        return value

    def _note_mutation(self, owner: Value) -> None:
        if owner.is_external and owner.tensor is not None and not owner.is_mutated:
            self.overwritten.append((owner.tensor, owner.tensor.clone()))
        owner.is_mutated = True

    def finish(self, result: Tensor) -> Graph | None:
        """The graph that computes `result`, or None if the step also launches kernels that the trace cannot see.

        Raises:
            UnprovenError: The step's Python has to run for every token.
        """
        output = self._value_of(result)
        self._unfold_mutated()
        for node in self._host_reads:
            if any(each.varies for each in node.inputs):
                raise UnprovenError(f"its step reads a tensor's value on the host, with {node.name}")
        if self._has_leaked(output):
            gc.collect()
            if self._has_leaked(output):
                raise UnprovenError("its step keeps a tensor in Python for the next one")
        is_filled = all(node.outputs[0].is_mutated for node in self._nodes if node.name in _ALLOCATIONS)
        is_complete = self._is_complete and is_filled and all(map(_outlives_the_step, self._externals))
        return Graph(self._nodes, output, self._device_type).pruned() if is_complete else None

    def _unfold_mutated(self) -> None:
        """A tensor that is later changed in place is no constant, and neither is anything computed from it."""
        for value in self._externals:
            value.varies |= value.is_mutated
        for node in self._nodes:
            if not node.outputs or node.outputs[0].varies:
                continue
            if any(each.varies for each in node.inputs) or any(each.owner.is_mutated for each in node.outputs):
                for value in node.outputs:
                    value.varies, value.tensor = True, None

    def _has_leaked(self, output: Value) -> bool:
        return any(
            value.varies and not value.owner.is_external and value.owner is not output.owner and alive() is not None
            for alive, value in self._values.values()
        )


def _outlives_the_step(external: Value) -> bool:
    """Whether anything but the trace holds this tensor. If not, native code made it during the step."""
    alive = weakref.ref(external.tensor)
    external.tensor = None
    external.tensor = alive()
    return external.tensor is not None


def _written_by(function: Any, name: str, args: Any, kwargs: Any) -> list[Tensor]:
    """The arguments that a call changes in place."""
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        operator: Any = function
        is_packet = isinstance(function, torch._ops.OpOverloadPacket)
        schema = (getattr(operator, operator.overloads()[0]) if is_packet else operator)._schema
        given = {each.name: value for each, value in zip(schema.arguments, args, strict=False)} | kwargs
        written = [each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write]
        return _tensors_in([given.get(each) for each in written])
    if name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace"):
        return _tensors_in(args[:1])
    return _tensors_in(kwargs["out"]) if "out" in kwargs else []


def _name_of(function: object) -> str:
    return getattr(function, "__name__", "")


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


# These run for every call of a step, where `torch.utils._pytree` is several times slower. It also skips slices.


def _map(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """`value`, with `function` applied to each instance of `kind` in it."""
    cls = type(value)
    if cls is tuple or cls is list:
        return cls([each if type(each) in _ATOMS else _map(each, kind, function) for each in value])
    if cls is dict:
        return {key: _map(each, kind, function) for key, each in value.items()}
    if isinstance(value, kind):
        return function(value)
    if cls is slice:
        return slice(*_map((value.start, value.stop, value.step), kind, function))
    if isinstance(value, tuple) and cls is not torch.Size:
        items = [_map(each, kind, function) for each in value]
        return cls(*items) if hasattr(value, "_fields") else cls(items)
    return value


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    found: list[Tensor] = []
    _map(value, Tensor, found.append)
    return found
