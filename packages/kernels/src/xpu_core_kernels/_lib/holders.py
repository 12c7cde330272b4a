"""Whether anything else can see a tensor's memory, which reference counts tell.

A variable, a hook's list or a cache holds the tensor or its base. A view, a detached copy or a tensor that autograd has
saved holds its storage. The counts of a tensor that nothing else holds differ between releases of Python and PyTorch,
so they are measured once, on such tensors.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

_Counts = tuple[object, ...]


def _counts(x: Any) -> _Counts:
    """All references to the memory of `x`, except those to its own Python object."""
    storage, base = x.untyped_storage(), x._base
    of_storage = torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)
    of_base = base is not None and (base._use_count(), sys.getrefcount(base), weakref.getweakrefcount(base))
    # Memory that NumPy, a file or another process has lent is not resizable, or is shared.
    is_lent = not storage.resizable() or (x.is_cpu and storage.is_shared())
    return x._use_count(), weakref.getweakrefcount(x), of_storage, of_base, is_lent


def is_only_holder(x: Tensor) -> bool:
    """Whether this Python object is the one way to reach the memory of `x`. The caller must know who holds that."""
    return _counts(x) in _measured(_counts_of_new_tensors)


def is_private_gradient(gradient: Tensor, control: Tensor) -> bool:
    """Whether only autograd holds this argument of a `backward` method. Call it from that method itself.

    `control` is another argument: the zeros that autograd makes for an unused output. It has come through the same
    Python frames, so it shows how many references those hold.
    """
    return _gradient_counts(gradient, control) in _measured(_counts_of_new_gradients)


def _gradient_counts(gradient: Tensor, control: Tensor) -> _Counts:
    return sys.getrefcount(gradient) - sys.getrefcount(control), *_counts(gradient)


@functools.cache
def _measured(probe: Callable[[], set[_Counts]]) -> set[_Counts]:
    """A new thread has none of the caller's modes and hooks, which could hold the probe's tensors."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(probe).result()


def _new_tensor(is_view: bool) -> Tensor:
    x = torch.ones(2, 2, device="cpu")
    return x.t() if is_view else x


def _counts_of_new_tensors() -> set[_Counts]:
    return {_counts(_new_tensor(is_view)) for is_view in (False, True)}


def _counts_of_new_gradients() -> set[_Counts]:
    found = set()

    class Receiver(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
            return x.clone(), x.new_empty(0)

        @staticmethod
        def backward(ctx: Any, gradient: Tensor, control: Tensor) -> None:
            found.add(_gradient_counts(gradient, control))

    class Sender(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, is_view: bool) -> Tensor:
            ctx.is_view = is_view
            return x.sum()

        @staticmethod
        def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
            return _new_tensor(ctx.is_view), None

    receive: Any = Receiver.apply
    send: Any = Sender.apply
    for is_view in (False, True):
        send(receive(_new_tensor(False).requires_grad_())[0], is_view).backward()
    return found
