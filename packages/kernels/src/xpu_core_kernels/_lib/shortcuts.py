"""Repeats what a call did for later calls that are like it, without checking and planning again.

Checks and plans cost the host more than the launch does, and every layer of a model makes the same calls.
"""

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, TypeVar, cast

import torch
from torch._C import _len_torch_dispatch_stack
from torch.autograd import forward_ad, profiler
from torch.compiler import is_compiling

from xpu_core_kernels._lib.bundles import tensors_in
from xpu_core_kernels._lib.device import REMEMBERED, Device, ready_device
from xpu_core_kernels._lib.operator import PLAIN_TENSORS, is_plain
from xpu_core_kernels._lib.recording import Recording, this_thread

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Shortcut = Callable[[Sequence[Any]], Any]

_NATIVE: Any = torch._C._dynamo.guards
_MOST_VARIANTS = 8
"""How many shortcuts may share a function, its options and the shape of its first tensor."""
_CONSTANTS = (type(None), bool, int, float, str, torch.dtype)


def with_shortcuts(tensors: int) -> Callable[[_Function], _Function]:
    """Decorate a function whose first `tensors` arguments are tensors or None, and whose others are options.

    The function may decide by its options, its tensors' metadata, grad mode and whether autocast is on. It must write
    only through `Device.launch`, and allocate with `layout.empty` or `empty_dense`. If a kernel or the caller gets any
    other new tensor, such as a view or a copy, such calls have no shortcut and always run in full.
    """

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def call(*inputs: Any) -> Any:
            if is_compiling() or type(first := inputs[0]) not in PLAIN_TENSORS:
                return function(*inputs)
            device, given = ready_device(first), inputs[:tensors]
            # A dispatch mode must see each operator, and the guards overlook one on autograd's threads.
            is_watched = _len_torch_dispatch_stack() or profiler._is_profiler_enabled
            if device is None or is_watched or forward_ad._current_level >= 0:
                return function(*inputs)
            try:
                key = function, first.shape, torch.is_grad_enabled(), inputs[tensors:], *map(type, given)
                variants = device.shortcuts.get(key, ())
            except (RuntimeError, TypeError):  # a nested tensor has no shape, and a list no hash
                variants = None
            for fits, pick, shortcut in variants or ():
                if fits(*pick(given)):
                    return shortcut(given) if shortcut else function(*inputs)
            if variants is None or not _can_record(given, inputs[tensors:]):
                return function(*inputs)
            return _record(function, inputs, given, device, key)

        # A PyTorch without these guards takes the full path, which is only slower.
        return cast(_Function, call) if hasattr(_NATIVE, "TensorGuards") else function

    return decorate


def _can_record(given: Sequence[Any], options: Sequence[Any]) -> bool:
    """If one tensor is two of the arguments, a recording could not tell which of them a kernel is to get."""
    present = [id(tensor) for tensor in given if tensor is not None]
    is_distinct = len(set(present)) == len(present)
    return is_distinct and is_plain(*given) and _is_constant(options)


def _is_constant(value: object) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, tuple) else type(value) in _CONSTANTS


def _record(
    function: Callable[..., Any], inputs: Sequence[Any], given: Sequence[Any], device: Device, key: tuple[Any, ...]
) -> Any:
    """Call the function, and leave a shortcut under `key`."""
    this_thread.recording = recording = Recording()
    try:
        result = function(*inputs)
    finally:
        this_thread.recording = None
    pick = _picker([place for place, tensor in enumerate(given) if tensor is not None])
    # It compares types, devices, dtypes, shapes, strides, `requires_grad` and dispatch keys in one native call. The
    # keys include the thread's, so it also fails under a transform, or if autocast has been switched.
    guards = _NATIVE.TensorGuards(*pick(given), dynamic_dims_sizes=None, dynamic_dims_strides=None)
    if len(device.shortcuts) >= REMEMBERED:
        device.shortcuts.clear()
    others = device.shortcuts.get(key, ())[: _MOST_VARIANTS - 1]
    device.shortcuts[key] = ((guards.check, pick, _shortcut(recording, given, result)), *others)
    return result


def _picker(places: Sequence[int]) -> Callable[[Any], Any]:
    """A function that gives the items at these places as a sequence, even if there is only one."""
    return itemgetter(*places) if len(places) > 1 else itemgetter(slice(places[0], places[0] + 1))


def _each(output: Any) -> tuple[Any, ...]:
    return output if type(output) is tuple else (output,)


def _shortcut(recording: Recording, given: Sequence[Any], result: Any) -> _Shortcut | None:
    """A function that does with other tensors what was done with the `given` ones. It keeps none of those alive.

    It lists all values in one order: the given tensors, the allocations, the constants, and the bundles of those.
    """
    node, known = recording.node, [*given, *recording.allocations]
    inputs, output = (node.inputs, node.output) if node else ((), result)
    bundles = [each for each in inputs if isinstance(each, tuple) and tensors_in(each)]
    members = [each for value in inputs for each in (value if any(value is b for b in bundles) else [value])]
    constants = [None, *filter(_is_constant, members)]
    places = {id(value): place for place, value in enumerate((*known, *constants, *bundles))}
    used = [*members, *_each(output), *[each for launch in recording.launches for each in launch.tensors]]
    if not recording.launches or not all(id(value) in places for value in used):
        return None
    if node and list(map(id, _each(result))) != list(map(id, _each(node.result))):
        return None

    def places_of(values: Sequence[object]) -> list[int]:
        return [places[id(value)] for value in values]

    # Inductor's code allocates with this function. It leaves out the dispatcher, which is half of the cost.
    allocate = getattr(_NATIVE, f"_empty_strided_{given[0].device.type}")
    layouts = [(tuple(each.shape), each.stride(), each.dtype) for each in recording.allocations]
    launches = [
        (each.function, each.grid, _picker(places_of(each.tensors)), each.scalars) for each in recording.launches
    ]
    bundlers = [(type(bundle), _picker(places_of(bundle))) for bundle in bundles]
    pick_output = itemgetter(*places_of(_each(output)))
    attach, pick_inputs = (node.attach, _picker(places_of(inputs))) if node else (None, tuple)

    def shortcut(tensors: Sequence[Any]) -> Any:
        values = [*tensors]
        for shape, strides, dtype in layouts:
            values.append(allocate(shape, strides, dtype))
        values += constants
        for launch, grid, pick, scalars in launches:
            launch(grid, *pick(values), *scalars)
        if attach is None:
            return pick_output(values)
        for kind, pick in bundlers:
            values.append(tuple.__new__(kind, pick(values)))
        return attach(*pick_inputs(values), [pick_output(values)])

    return shortcut
