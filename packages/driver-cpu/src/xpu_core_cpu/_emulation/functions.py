"""Every call of a PyTorch function from Python: answer where a tensor is, and turn `xpu` into `cpu` on the way down.

The device that a call has named is left in `places.call` for the operators that it runs.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.utils._device
from torch import Tensor
from torch._C import DisableTorchFunction
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from xpu_core_cpu._emulation import refusals
from xpu_core_cpu._emulation.graphs import is_in_graph, note_move_to_host
from xpu_core_cpu._emulation.kernels import AS_ON_A_GPU, with_inner_calls_visible
from xpu_core_cpu._emulation.memory import allocator
from xpu_core_cpu._emulation.places import (
    GPU,
    HOST,
    PLAIN_TYPES,
    PRESUMED_GPU,
    XPU,
    Place,
    call,
    has_foreign_modes,
    is_pinned,
    is_wrapper,
    names_xpu,
    pin,
    place_of,
    put,
    tensors_in,
)

_ANSWERS_ON_XPU: dict[object, object] = {
    Tensor.device.__get__: XPU,
    Tensor.is_xpu.__get__: True,  # type: ignore[attr-defined]
    Tensor.is_cpu.__get__: False,  # type: ignore[attr-defined]
    Tensor.get_device: 0,
}
#: They take a device as a value, and make nothing there.
_PARSERS = (torch.device, torch._C._nn._parse_to)
#: Frequent calls that have nothing to do with devices.
_UNCONCERNED = frozenset(
    [getattr(Tensor, name).__get__ for name in ("shape", "dtype", "ndim", "requires_grad", "grad", "data", "layout")]
    + [getattr(Tensor, name) for name in ("size", "stride", "dim", "numel", "data_ptr", "is_contiguous", "view")]
    + [Tensor.is_floating_point, Tensor.element_size, Tensor.transpose, Tensor.untyped_storage]
)
#: They fill a new tensor from Python's data without an operator that we would see.
_FROM_DATA = (torch.tensor, Tensor.new_tensor, Tensor.new)
_CONVERSIONS = (torch.tensor, torch.as_tensor, torch.asarray)
_COPIES = (Tensor.copy_, Tensor.__setitem__)
#: They move an argument to the GPU in C++, where that does nothing.
_MOVING_INSIDE = (torch.ctc_loss, torch.nn.functional.ctc_loss)
_AUTOGRAD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


class EmulatedTensors(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or torch._guards.CompileContext.try_get():  # a graph is one for the CPU
            named = args[1] if func is Tensor.to and len(args) > 1 else kwargs.get("device")
            names_host = func is Tensor.cpu or (isinstance(named, str) and named == "cpu")
            if names_host and torch.compiler.is_dynamo_compiling():
                note_move_to_host()
            func, args, kwargs = _on_cpu(func, args, kwargs)
            return func(*args, **kwargs)
        if func in _UNCONCERNED or not allocator.cards:  # a thread may outlive the emulation with this on its stack
            return func(*args, **kwargs)
        if func in _PARSERS:
            func, args, kwargs = _on_cpu(func, args, kwargs)
            return func(*args, **kwargs)
        if func in _ANSWERS_ON_XPU:
            return _ANSWERS_ON_XPU[func] if _place(args[0]) else func(*args, **kwargs)
        if func in _SPECIAL and (result := _SPECIAL[func](*args, **kwargs)) is not NotImplemented:
            return result
        return _call(func, args, kwargs)


mode = EmulatedTensors()


def showing_xpu() -> contextlib.AbstractContextManager[object]:
    """A mode is off while it handles a call. This turns it on for the program's own code that such a call runs."""
    return contextlib.nullcontext() if mode in _get_current_function_mode_stack() else mode


def _place(tensor: Tensor) -> Place:
    with DisableTorchFunction():
        return place_of(tensor)


def _on_cpu(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Sequence[Any], dict[str, Any]]:
    """The same call with `cpu` for `xpu`. Dynamo traces this."""
    own = {name: value for name, value in kwargs.items() if name != "pin_memory"}
    if func in _PARSERS:  # a bare index means the accelerator
        if args and isinstance(args[0], int):
            args = (torch.device("xpu", args[0]), *args[1:])
        if isinstance(own.get("device"), int):
            own["device"] = torch.device("xpu", own["device"])
        return func, args, own
    if func is Tensor.xpu:
        names_xpu(args[1] if len(args) > 1 else own.get("device"))
        return Tensor.to, (args[0], "cpu"), {name: value for name, value in own.items() if name != "device"}
    if func is Tensor.pin_memory:
        return Tensor.clone, args[:1], {}
    if func is Tensor.to and len(args) > 1 and names_xpu(args[1]):
        args = (args[0], "cpu", *args[2:])
    if names_xpu(own.get("device")):
        own["device"] = "cpu"
    return func, args, own


def _call(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    with DisableTorchFunction():
        default = torch.utils._device.CURRENT_DEVICE
        if default and kwargs.get("device") is None and func in torch.utils._device._device_constructors():
            kwargs = {**kwargs, "device": default}
        tensors = tensors_in((*args, *kwargs.values()))
        places = [place_of(tensor) for tensor in tensors]
        source, destination = max(places, default=HOST), _destination(func, args, kwargs)
        if kwargs.get("generator") is not None:
            refusals.check_generator(kwargs["generator"], source if destination is None else destination)
        pins = func is Tensor.pin_memory or kwargs.get("pin_memory")
        if pins and (source if destination is None else destination) is GPU:
            raise RuntimeError(f"Only dense CPU tensors can be pinned, and this one is on {XPU}")
        if source and HOST in places and destination is None and func not in _AUTOGRAD and torch.is_grad_enabled():
            args = _with_gradients_crossing(func, args, places[0])
        own = AS_ON_A_GPU.get(func)
        if own and (HOST in places or not _is_plain_call(tensors) or is_in_graph()):
            own = None
        if destination is not None or pins or "pin_memory" in kwargs:
            func, args, kwargs = _on_cpu(func, args, kwargs)
    outer = call.source, call.destination
    call.source, call.destination = min(source, PRESUMED_GPU) if func in _MOVING_INSIDE else source, destination
    try:
        if own is None or (result := own(*args, **kwargs)) is NotImplemented:
            result = func(*args, **kwargs)
        if destination is not None and isinstance(result, Tensor):
            result = _delivered(func, result, destination, tensors[0] if tensors else None)
    finally:
        call.source, call.destination = outer
    if pins:
        with DisableTorchFunction():
            pin(result)
    return result


def _is_plain_call(tensors: Sequence[Tensor]) -> bool:
    """Whether nothing else, such as a subclass, a dispatch mode or `vmap`, expects to see PyTorch's own operators."""
    is_watched = has_foreign_modes() or torch._C._are_functorch_transforms_active()
    is_watched = is_watched or torch._C._is_tracing() or torch.autograd.forward_ad._current_level >= 0
    return not is_watched and all(type(each) in PLAIN_TYPES for each in tensors)


def _destination(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Place | None:
    """The device that a call asks for, if it does."""
    if func is Tensor.xpu or func is Tensor.cpu:
        return GPU if func is Tensor.xpu else HOST
    named = kwargs.get("device")
    if named is None:
        if func is Tensor.to or func is Tensor.type_as:
            named = args[1] if len(args) > 1 else kwargs.get("other")
        elif func in _FROM_DATA or func in _CONVERSIONS:
            named = args[0] if args and isinstance(args[0], Tensor) else "cpu"
        elif func in _factories():
            named = "cpu"
        else:
            return None
    if isinstance(named, Tensor):
        return place_of(named)
    if not isinstance(named, int | str | torch.device):
        return None
    return GPU if names_xpu(named) else None if is_in_graph() else HOST


@functools.cache
def _factories() -> frozenset[object]:
    """Functions whose result is on the default device, even if a size or a value is given as a tensor on the GPU."""
    functions = torch.utils._device._device_constructors()
    return frozenset(each for each in functions if not re.match("sparse|nested|vander", each.__name__))


def _delivered(func: Any, result: Tensor, destination: Place, first: Tensor | None) -> Tensor:
    """To PyTorch both devices are one, so it returns a tensor as it is where a GPU would copy it."""
    with DisableTorchFunction():
        is_misplaced = bool(place_of(result)) != bool(destination) and result.is_cpu
        if is_misplaced and destination is GPU:
            refusals.check_float64([result])
        if is_misplaced and destination and (func in _FROM_DATA or (is_wrapper(result) and result is not first)):
            put(result, destination)
            return result
    if is_misplaced:
        result = result.clone()
    with DisableTorchFunction():
        origin = destination if first is None else place_of(first)
        if result.grad_fn is not None and bool(origin) != bool(destination) and result is not first:
            result.grad_fn.register_hook(_moving_gradients(origin))
    return result


def _moving_gradients(place: Place) -> Callable[..., Any]:
    def hook(gradients: Sequence[Tensor | None], _: object) -> tuple[Tensor | None, ...]:
        return tuple(each if each is None else _moved(each, place) for each in gradients)

    return hook


def _moved(tensor: Tensor, place: Place) -> Any:
    with DisableTorchFunction():
        return _call(Tensor.to, (tensor, XPU if place else "cpu"), {})


def _with_gradients_crossing(func: Any, args: Sequence[Any], first: Place) -> Sequence[Any]:
    """Move the inputs that may cross between devices and need a gradient, so that it finds its way back."""
    if func in _COPIES:
        value: Any = args[1 if func is Tensor.copy_ else 2] if len(args) > 1 else None
        is_crossing = isinstance(value, Tensor) and value.requires_grad and (not value.dim() or func is Tensor.copy_)
        return [_moved(value, first) if is_crossing and each is value else each for each in args]
    if getattr(func, "__name__", "").startswith("__set"):
        return args
    return [
        _moved(each, GPU) if isinstance(each, Tensor) and each.requires_grad and not each.dim() else each
        for each in args
    ]


def _to_numpy(tensor: Tensor, *args: object, force: bool = False, **options: object) -> Any:
    if force and _place(tensor):
        return _moved(tensor.detach(), HOST).numpy(force=True)
    if _place(tensor) is GPU and not is_in_graph():
        raise TypeError(f"can't convert {XPU} device type tensor to numpy. Call .cpu() on it first")
    return NotImplemented


def _type(tensor: Tensor, dtype: Any = None, *args: Any, **options: Any) -> Any:
    """A type such as `torch.FloatTensor` names a device too."""
    if dtype is None:
        return tensor.type().replace("torch.", "torch.xpu.") if _place(tensor) else NotImplemented
    if isinstance(dtype, torch.dtype):
        return NotImplemented
    place = GPU if isinstance(dtype, str) and ".xpu." in dtype else HOST
    converted = _call(Tensor.type, (tensor, dtype.replace(".xpu.", ".") if place else dtype, *args), options)
    return _moved(converted, place)


def _set_gradient(tensor: Tensor, gradient: object) -> Any:
    if isinstance(gradient, Tensor) and {_place(tensor), _place(gradient)} == {HOST, GPU}:
        raise RuntimeError(f"A gradient must be on the device of its tensor, but they are on {XPU} and cpu")
    return NotImplemented


def _is_pinned(tensor: Tensor, device: object = None) -> bool:
    with DisableTorchFunction():
        return is_pinned(tensor)


def _text(tensor: Tensor, **options: Any) -> Any:
    if not _place(tensor) or type(tensor) not in PLAIN_TYPES:
        return NotImplemented
    with mode:
        return torch._tensor_str._str(tensor, **options)


def _multi_head_attention(*args: Any, **kwargs: Any) -> Any:
    """Its attention and dropout are to run as on a GPU too."""
    with mode:
        return with_inner_calls_visible(torch.nn.functional.multi_head_attention_forward)(*args, **kwargs)


#: Asked first. They answer `NotImplemented` to let the call go on.
_SPECIAL: dict[object, Callable[..., Any]] = {
    Tensor.numpy: _to_numpy,
    Tensor.__array__: _to_numpy,
    Tensor.type: _type,
    Tensor.grad.__set__: _set_gradient,  # type: ignore[union-attr]
    Tensor.is_pinned: _is_pinned,
    Tensor.__repr__: _text,
    torch.nn.functional.multi_head_attention_forward: _multi_head_attention,
}
