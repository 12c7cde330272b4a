"""Every operator, below autograd: check its inputs, choose its kernel, and put its results on their device."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DisableTorchFunction, DispatchKey, DispatchKeySet
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from xpu_core_cpu._emulation import kernels, refusals
from xpu_core_cpu._emulation.functions import showing_xpu
from xpu_core_cpu._emulation.graphs import is_in_graph, may_move_to_host
from xpu_core_cpu._emulation.memory import allocator
from xpu_core_cpu._emulation.places import (
    GPU,
    HOST,
    PRESUMED_GPU,
    Place,
    call,
    has_foreign_modes,
    is_wrapper,
    place_of,
    put,
    tensors_in,
)

_KERNEL_KEYS = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)
#: A smaller result is computed before it is found not to fit.
_LARGE_BYTES = 256 << 20


class _Traits(NamedTuple):
    #: The operator's name if it is one of PyTorch's own, or else empty.
    name: str
    is_view: bool
    #: It only calls other operators. Autograd takes these apart, so they arrive whole only where that is off.
    is_composite: bool
    #: It writes into tensors whose size it does not change.
    is_in_place: bool


@functools.cache
def _traits(op: Any) -> _Traits:
    if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten":
        return _Traits("", False, False, False)
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    is_composite = has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")
    name = op._opname
    return _Traits(name, op.is_view, is_composite, name.endswith("_") and not name.startswith("resize"))


class EmulatedOperators(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Dynamo is to compile under this mode, and turn it on again to run what it has compiled."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """PyTorch's way to hide the handler from Dynamo imports that, and slows each call. `patches.py` has another."""
        return False

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        traits, kwargs = _traits(op), kwargs or {}
        with DisableTorchFunction():
            if not allocator.cards or (traits.is_view and not traits.is_composite):
                return op(*args, **kwargs)
            # A subclass or a tracer that comes after us expects the operator as it is.
            if types or has_foreign_modes() or not isinstance(op, torch._ops.OpOverload):
                return op(*args, **kwargs) if traits.is_view else _run_opaque(op, traits, args, kwargs)
            if traits.is_composite:
                with seeing_operators():
                    return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            if traits.name:
                return _run_opaque(op, traits, args, kwargs)
            keys = _keys_of_kernel(op, tensors_in((*args, *kwargs.values())))
        # A library's kernel is a program like any other, which sees `xpu` and allocates there.
        with seeing_operators(), showing_xpu():
            return op.redispatch(keys, *args, **kwargs)


mode = EmulatedOperators()  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def seeing_operators() -> Iterator[None]:
    """Turn the mode on where PyTorch has turned it off."""
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def _place_of_results(places: Sequence[Place]) -> Place:
    if call.destination is not None:
        return call.destination
    if not places:
        return call.source or (PRESUMED_GPU if is_in_graph() else HOST)
    place = max(places)
    return PRESUMED_GPU if place is GPU and may_move_to_host.is_set() and is_in_graph() else place


def _run_opaque(op: Any, traits: _Traits, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Only the results count as memory, since what the CPU's kernel allocates for itself says nothing of a GPU's."""
    name, tensors = traits.name, tensors_in((*args, *kwargs.values()))
    places = [place_of(tensor) for tensor in tensors]
    is_mixed = HOST in places and GPU in places
    if name and is_mixed and call.source is GPU:
        refusals.check_devices(op, args, kwargs, tensors)
    lacks_float64 = not allocator.cards[-1].properties["has_fp64"]
    if lacks_float64:
        refusals.check_float64(tensor for tensor, at in zip(tensors, places, strict=True) if at is GPU)
    place = _place_of_results(places)
    if traits.is_in_place or not place:
        return op(*args, **kwargs)
    if name:
        _require_room(op, args, kwargs, tensors)
    result = kernels.run(op, name, args, kwargs, tensors)
    results = tensors_in([result])
    if name == "_pack_padded_sequence":
        refusals.check_lengths(args[1])
        results.pop()  # the batch sizes stay on the host
    elif is_mixed and name.startswith("_foreach_") and isinstance(args[0], list):
        results = [each for each, given in zip(results, args[0], strict=False) if place_of(given)]
    if HOST in places:
        results = [each for each in results if place_of(each) or not any(each is given for given in tensors)]
    if lacks_float64 and place is GPU:
        refusals.check_float64(results)
    for each in results:
        put(each, place)
    return result


def _keys_of_kernel(op: Any, tensors: Sequence[Tensor]) -> DispatchKeySet:
    """The dispatch keys that lead to the kernel of a library's operator."""
    if _place_of_results([place_of(tensor) for tensor in tensors]) and _takes_xpu_kernel(op):
        return DispatchKeySet(DispatchKey.XPU)
    keys = DispatchKeySet(DispatchKey.CPU)
    for tensor in tensors:
        keys = keys | torch._C._dispatch_keys(tensor)
    return keys & _KERNEL_KEYS


def _takes_xpu_kernel(op: Any) -> bool:
    """Only kernels written in Python count. One in C++ would need the real GPU, so its CPU twin stands in for it.

    Where Python has a kernel for the CPU and none for `xpu`, the dispatcher takes the operator's general one, or
    raises the error that it would on a GPU.
    """
    name, in_python = op.name().replace("::", "/"), torch.library._impls
    has_only_cpus = f"{name}/CPU" in in_python and not op.has_kernel_for_dispatch_key(DispatchKey.XPU)
    return has_only_cpus or f"{name}/XPU" in in_python


def _require_room(op: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: Sequence[Tensor]) -> None:
    """Refuse a large result that does not fit before it is computed, as the host may have no room for it either."""
    sizes = [each for each in args if type(each) is list and each and all(type(size) is int for size in each)]
    elements = 1
    for count in (*map(Tensor.numel, tensors[:3]), *map(math.prod, sizes)):
        elements *= count
    if elements * 8 <= _LARGE_BYTES or elements <= (limit := allocator.room() // 8):  # at 8 bytes each
        return
    # Broadcasting and matrix products give no more than the largest size in each dimension.
    shapes = map(reversed, [*sizes, *(tensor.shape for tensor in tensors if not tensor.is_nested)])
    bound = math.prod(map(max, itertools.zip_longest(*shapes, fillvalue=1)))
    if (bound <= limit and op._opname != "repeat") or op._schema.is_mutable or any(map(is_wrapper, tensors)):
        return
    try:
        meta_args, meta_kwargs = tree_map_only(Tensor, _on_meta, (args, kwargs))
        if any(each.name == "device" for each in op._schema.arguments):
            meta_kwargs |= {"device": "meta"}
        with torch._C._EnableTorchFunction():  # this may import Dynamo, which needs that
            results = tensors_in([op(*meta_args, **meta_kwargs)])
    except Exception:  # the size depends on the data, or the arguments are wrong, which the real call will say
        return
    if op._opname not in ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"):  # views in all but their schema
        allocator.require(sum(each.untyped_storage().nbytes() for each in results))


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
