"""Tensors that say that they are on `xpu`.

A storage counts as the GPU's unless it is marked as the host's. Autograd and compiled graphs make tensors where no
Python sees it, and those are the GPU's in a program that computes there. As that is a guess, what a GPU would refuse is
refused only between tensors that are marked.
"""

from __future__ import annotations

import contextlib
import gc
import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.utils._device
from torch import Tensor
from torch.overrides import TorchFunctionMode

from xpu_core import ArgumentError, Launcher, MissingComponentError

XPU = torch.device("xpu", 0)
_MARK, _PINNED = "_xpu_core_is_emulated", "_xpu_core_is_pinned"
_ON_XPU: dict[object, object] = {
    Tensor.device.__get__: XPU,
    Tensor.is_xpu.__get__: True,  # type: ignore[attr-defined]
    Tensor.is_cpu.__get__: False,  # type: ignore[attr-defined]
    Tensor.get_device: 0,
    Tensor.record_stream: None,
}
_MOVES = (Tensor.to, Tensor.xpu, Tensor.cpu, Tensor.type_as)
#: They take a device as a value, and make nothing there.
_PARSERS = (torch.device, torch._C._nn._parse_to)
#: Operators that take tensors of the host beside those of a GPU, or only look at a tensor's shape.
_ACROSS_DEVICES = re.compile(
    r"to|(_foreach_)?copy_?|\w+_as_?|new_\w+|_*(get|set)item_*|index(_put_?)?|is_\w+|_has_\w+|result_type"
    r"|__set__|backward|grad|(as_)?tensor|asarray|atleast_\dd|broadcast_tensors|tensor_split|narrow|_?ctc_loss"
    r"|_(un)?pack_\w+|_pad_\w+|lstm|gru|rnn_\w+|_foreach_addc\w+|_fused_\w+|_amp_\w+"
)
_GRAPH_RUNNERS = ("torch._functorch._aot_autograd", "torch._inductor", "torch.fx.graph_module")
_AS_NUMPY = (Tensor.numpy, Tensor.__array__)


def names_xpu(device: object) -> bool:
    """Whether a `device` argument means the GPU."""
    if isinstance(device, int):
        device = torch.device("xpu", device)
    if isinstance(device, str) and device.startswith("xpu"):
        device = torch.device(device)
    if not isinstance(device, torch.device) or device.type != "xpu":
        return False
    if device.index:
        raise MissingComponentError(f"emulate_xpu shows one GPU, so there is no {device}. Use xpu:0")
    return True


def mark(storage: Any, is_emulated: bool) -> Any:
    vars(storage).setdefault(_MARK, is_emulated)
    return storage


def _storage(tensor: Tensor) -> Any:
    """None for a tensor that is not in memory, or has no single piece of it."""
    with contextlib.suppress(RuntimeError):
        return tensor.untyped_storage() if tensor.is_cpu else None
    return None


def _is_emulated(tensor: Tensor) -> bool:
    storage = _storage(tensor)
    if storage is None:
        return tensor.is_cpu
    return bool(getattr(storage, _MARK) if hasattr(storage, _MARK) else storage.resizable())  # NumPy's is not


def _mark_of(tensor: Tensor) -> bool | None:
    return getattr(_storage(tensor), _MARK, None)


def _is_in_graph() -> bool:
    """A compiled graph is one for the CPU, so there `cpu` may mean either device."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))
    return any(module.startswith(_GRAPH_RUNNERS) for module in modules)


def allocated_bytes() -> int:
    """Of the GPU's tensors that Python holds."""
    with torch._C.DisableTorchFunction():
        tensors = [each for each in gc.get_objects() if issubclass(type(each), Tensor) and _is_emulated(each)]
        storages = [
            storage for storage in map(_storage, tensors) if storage is not None and storage.device.type == "cpu"
        ]
        return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


def _tensors(values: Any) -> Iterator[Tensor]:
    if isinstance(values, Tensor):
        yield values
    elif isinstance(values, tuple | list):
        for value in values:
            if isinstance(value, Tensor | tuple | list):
                yield from _tensors(value)


def _marked(result: Any, is_emulated: bool) -> Any:
    for tensor in _tensors(result):
        if (storage := _storage(tensor)) is not None:
            mark(storage, is_emulated)
    return result


def _on_cpu(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Sequence[Any], dict[str, Any]]:
    """The same call with `cpu` for `xpu`. Dynamo traces this."""
    own = {name: value for name, value in kwargs.items() if name != "pin_memory"}
    if func is Tensor.xpu:
        names_xpu(args[1] if len(args) > 1 else own.get("device"))
        return Tensor.to, (args[0], "cpu"), {name: value for name, value in own.items() if name != "device"}
    if func is Tensor.pin_memory:
        return Tensor.clone, args[:1], {}
    if func is Tensor.to and len(args) > 1 and names_xpu(args[1]):
        args = (args[0], "cpu", *args[2:])
    if func not in _PARSERS and names_xpu(own.get("device")):
        own["device"] = "cpu"
    return func, args, own


class EmulatedTensors(TorchFunctionMode):
    #: A thread may outlive the emulation with this on its stack.
    is_on = True

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or torch._guards.CompileContext.try_get():  # a graph is one for the CPU
            func, args, kwargs = _on_cpu(func, args, kwargs)
            return func(*args, **kwargs)
        if not self.is_on or func in _PARSERS:
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            if func in _ON_XPU and _is_emulated(args[0]):
                return _ON_XPU[func]
            if kwargs.get("device") is None and func in torch.utils._device._device_constructors():
                kwargs = {**kwargs, "device": torch.utils._device.CURRENT_DEVICE}
            _refuse_as_a_gpu_would(func, args, kwargs)
            is_emulated = _destination(func, args, kwargs)
            is_pinned = func is Tensor.pin_memory or kwargs.get("pin_memory")
            func, args, kwargs = _on_cpu(func, args, kwargs)
        result = func(*args, **kwargs)
        if is_emulated is None:
            return result
        with torch._C.DisableTorchFunction():
            source = args[0] if args else None
            is_shared = isinstance(result, Tensor) and isinstance(source, Tensor) and result is source
            crosses = is_shared and func in (*_MOVES, torch.as_tensor) and _is_emulated(result) != is_emulated
        result = result.clone() if crosses else result
        with torch._C.DisableTorchFunction():
            if is_pinned:
                setattr(_storage(result), _PINNED, True)
            return _marked(result, is_emulated)


def _refuse_as_a_gpu_would(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """With PyTorch's own types of error. A host tensor with no dimensions counts as a number."""
    if func in _AS_NUMPY and _mark_of(args[0]) and not kwargs.get("force"):
        raise TypeError(f"A tensor on {XPU} cannot become a NumPy array. Call .cpu() on it first")
    tensors = list(_tensors([args, list(kwargs.values())]))
    if any(_mark_of(tensor) is False and tensor.dim() for tensor in tensors) and any(map(_mark_of, tensors)):
        name = getattr(func, "__name__", "").partition(".")[0]
        is_torchs = getattr(func, "namespace", "aten") == "aten" and not isinstance(func, torch._ops.OpOverloadPacket)
        if is_torchs and not _ACROSS_DEVICES.fullmatch(name) and not _is_in_graph():
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} was given {XPU} and cpu")


def _destination(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool | None:
    """Whether the call's results are on the GPU. None where that is not known."""
    if func is Tensor.xpu or func is Tensor.cpu:
        return func is Tensor.xpu
    place = kwargs.get("device")
    if func in _MOVES and place is None:
        place = args[1] if len(args) > 1 else kwargs.get("other")
    if isinstance(place, Tensor):
        return _is_emulated(place)
    if isinstance(place, int | str | torch.device):
        return names_xpu(place) or (None if _is_in_graph() else False)
    tensors = list(_tensors([args, list(kwargs.values())]))
    if not any(map(_is_emulated, tensors)):
        return False
    return True if any(map(_mark_of, tensors)) else None


class PlainLauncher:
    """A launcher that sees tensors as they are, and refuses those of the host among those of the GPU."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self.close: Callable[[], None] = launcher.close

    def __call__(self, *args: Any) -> None:
        with torch._C.DisableTorchFunction():
            tensors = [each for each in _tensors(args) if each.numel() and not hasattr(_storage(each), _PINNED)]
            if {True, False} <= set(map(_mark_of, tensors)) and not _is_in_graph():
                raise ArgumentError(f"A kernel was given tensors of both {XPU} and the host. Move them with .to('xpu')")
            self._launcher(*args)
