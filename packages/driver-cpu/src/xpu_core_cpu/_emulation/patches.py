"""The places where PyTorch allocates or reads a device without a function or an operator that we would see."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, UntypedStorage
from torch._subclasses.meta_utils import MetaTensorDescriber

from xpu_core import Runtime
from xpu_core_cpu._emulation import autocast, functions, operators
from xpu_core_cpu._emulation.functions import EmulatedTensors, showing_xpu
from xpu_core_cpu._emulation.memory import allocator
from xpu_core_cpu._emulation.places import (
    GPU,
    PRESUMED_GPU,
    XPU,
    block_of,
    call,
    names_xpu,
    place_of,
    put_storage,
)

_BEFORE_TORCHS_OWN = 5
_GUARDS = "torch._dynamo.guards"
_StockGenerator = torch.Generator


class _XpuGenerator(_StockGenerator):
    device = XPU

    def clone_state(self) -> Any:
        return _XpuGenerator().set_state(self.get_state())

    def __reduce__(self) -> Any:
        return torch.Generator, (XPU,), super().__reduce__()[2]


class _AnyGenerator(type(_StockGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _StockGenerator)


class Generator(_StockGenerator, metaclass=_AnyGenerator):
    """Takes the place of `torch.Generator`, which cannot be made for a device that is absent."""

    def __new__(cls, device: Any = "cpu") -> Any:
        return _XpuGenerator() if names_xpu(device) else _StockGenerator(device)


@contextlib.contextmanager
def installed(runtime: Runtime) -> Iterator[None]:
    """Emulate tensors in this thread and in those that start from now on."""
    _hide_from_dynamo(EmulatedTensors.__torch_function__, autocast._run, operators.EmulatedOperators.__torch_dispatch__)
    if not hasattr(torch._C._dynamo.guards, "set_is_in_mode_without_ignore_compile_internals"):
        runtime.when_imported(_GUARDS, _guarding_under_the_mode)
    loaders = [(_BEFORE_TORCHS_OWN, _saved_location, _loaded), *torch.serialization._package_registry]
    wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
        (threading.Thread, "_bootstrap_inner", _start_thread),
        (torch.autograd, "_engine_run_backward", _run_backward),
        (torch._C._autograd, "_push_saved_tensors_default_hooks", _push_saved_tensor_hooks),
        (torch._C, "_group_tensors_by_device_and_dtype", _group_tensors),
        (torch._C._dynamo.guards, "_empty_strided_cpu", _allocate_in_graph),
        (MetaTensorDescriber, "describe_tensor", _describe_for_tracing),
        (UntypedStorage, "resize_", _resize_storage),
        (UntypedStorage, "clone", _clone_storage),
    ]
    with contextlib.ExitStack() as undo:
        for owner, name, wrapper in wrappers:
            undo.enter_context(mock.patch.object(owner, name, _wrapped(getattr(owner, name), wrapper)))
        undo.enter_context(mock.patch.object(torch, "Generator", Generator))
        undo.enter_context(mock.patch.object(torch.serialization, "_package_registry", loaders))
        undo.enter_context(autocast.casting())
        undo.enter_context(_in_this_thread())
        yield


def _wrapped(stock: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(stock)(lambda *args, **kwargs: wrapper(stock, *args, **kwargs))


def _hide_from_dynamo(*functions: Any) -> None:
    """Between graphs, Dynamo compiles every Python function that runs. These and what they call are not the program."""
    frames = torch._C._dynamo.eval_frame
    never = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, never)


def _guarding_under_the_mode() -> contextlib.AbstractContextManager[object]:
    """Older Dynamos record a tensor's dispatch keys with modes off and compare them with modes on, so never match."""

    def build(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with operators.seeing_operators():
            stock(*args, **kwargs)

    guards = sys.modules[_GUARDS].CheckFunctionManager
    return mock.patch.object(guards, "__init__", _wrapped(guards.__init__, build))


@contextlib.contextmanager
def _in_this_thread() -> Iterator[None]:
    own = torch._C
    with (
        _on_stack(
            functions.mode,
            own._push_on_torch_function_stack,
            own._pop_torch_function_stack,
            own._len_torch_function_stack,
        ),
        _on_stack(
            operators.mode,
            own._push_on_torch_dispatch_stack,
            lambda: own._pop_torch_dispatch_stack(None),
            own._len_torch_dispatch_stack,
        ),
        autocast.in_this_thread(),
    ):
        yield


@contextlib.contextmanager
def _on_stack(
    mode: object, push: Callable[[Any], None], pop: Callable[[], Any], length: Callable[[], int]
) -> Iterator[None]:
    """Unlike a mode's own `with`, this sets no flag for the whole process, and may end beneath the program's modes."""
    push(mode)
    try:
        yield
    finally:
        above = []
        while length() and (other := pop()) is not mode:
            above.append(other)
        for other in reversed(above):
            push(other)


def _start_thread(stock: Callable[..., None], thread: threading.Thread) -> None:
    with _in_this_thread():
        stock(thread)


def _run_backward(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Gradient formulas in C++ make tensors on `cpu` whichever device they mean."""
    source = call.source
    call.source = min(source, PRESUMED_GPU)
    try:
        with showing_xpu():
            return stock(*args, **kwargs)
    finally:
        call.source = source


def _push_saved_tensor_hooks(stock: Callable[..., None], *hooks: Callable[..., Any]) -> None:
    """They run in the middle of a call. Checkpointing compares devices there, and offloading moves tensors."""

    def show(hook: Callable[..., Any], value: Any) -> Any:
        with torch._C._EnableTorchFunction(), showing_xpu():
            return hook(value)

    stock(*(_wrapped(hook, show) for hook in hooks))


def _group_tensors(stock: Callable[..., Any], lists: Sequence[Sequence[Tensor | None]], with_indices: bool) -> Any:
    """Optimizers and gradient clipping move tensors to the device that names each group."""
    groups: dict[Any, Any] = {}
    with torch._C.DisableTorchFunction():
        for (device, dtype), (members, indices) in stock(lists, with_indices).items():
            devices = [XPU if place_of(tensor) else device for tensor in members[0]]
            for each in dict.fromkeys(devices):
                *chosen, numbers = (
                    [item for item, at in zip(items, devices, strict=False) if at == each]
                    for items in (*members, indices)
                )
                groups[each, dtype] = chosen, numbers
    return groups


def _allocate_in_graph(stock: Callable[..., Tensor], size: Any, stride: Any, dtype: torch.dtype) -> Tensor:
    """Inductor's code allocates through a shortcut past the dispatcher, and keeps this function once it is loaded."""
    tensor = stock(size, stride, dtype)
    if allocator.cards:
        with torch._C.DisableTorchFunction():
            put_storage(tensor.untyped_storage(), PRESUMED_GPU)
    return tensor


def _describe_for_tracing(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`torch.export` is to make fake tensors for the CPU. Autograd would abort the process over one for `xpu`."""
    with torch._C.DisableTorchFunction():
        return stock(*args, **kwargs)


def _resize_storage(stock: Callable[..., Any], storage: UntypedStorage, size_bytes: int) -> Any:
    """FSDP frees and restores its parameters this way."""
    if block := block_of(storage):
        block.resize(size_bytes)
    return stock(storage, size_bytes)


def _clone_storage(stock: Callable[..., Any], storage: UntypedStorage) -> Any:
    """`copy.deepcopy` of a tensor comes here."""
    block = block_of(storage)
    return put_storage(stock(storage), block.place) if block else stock(storage)


def _saved_location(storage: UntypedStorage) -> str | None:
    return str(XPU) if block_of(storage) else None


def _loaded(storage: UntypedStorage, location: str) -> Any:
    """A storage that maps its file is copied, as a GPU would."""
    return put_storage(storage if storage.resizable() else storage.clone(), GPU) if names_xpu(location) else None
