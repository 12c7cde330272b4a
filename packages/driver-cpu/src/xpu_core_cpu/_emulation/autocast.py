"""`torch.autocast("xpu")`, with a GPU's lists of operators. PyTorch's own kernels for it would skip our tensors.

The CPU's autocast is switched along with it, because compiled code calls the device `cpu` when it asks whether autocast
is on, or turns it off. The kernels here come first, and keep the CPU's lists from applying.
"""

from __future__ import annotations

import contextlib
import functools
import re
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

from xpu_core_cpu._emulation.places import is_wrapper, place_of, tensors_in

_BOTH_KEYS = DispatchKeySet(DispatchKey.AutocastXPU) | DispatchKeySet(DispatchKey.AutocastCPU)
#: The dispatcher tells which operators autocast handles, but not how. Those not named here run in float32.
_IN_LOWER_PRECISION = re.compile(
    r"_?conv\w+|\w*mm|\w*mv|addr|\w*matmul|einsum|linear|linalg_(vecdot|multi_dot)|prelu|\w+_cell|\w+_attention"
)
_IN_WIDEST_TYPE = re.compile(r"addc\w+|atan2|bilinear|cross|v?dot|tensordot|grid_sampler|index_put|scatter_add")
#: They return float32 without a converted copy of their input, unless the call gives a dtype.
_WITH_FLOAT32_RESULT = re.compile(r"(cum)?(sum|prod)|(log_)?softmax|linalg_\w+_norm")


def _is_eligible(tensor: Tensor) -> bool:
    """While a graph is traced its tensors are wrappers, which count as the GPU's."""
    is_narrow_float = tensor.is_floating_point() and tensor.dtype != torch.float64
    return is_narrow_float and tensor.is_cpu and bool(is_wrapper(tensor) or place_of(tensor))


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list | tuple):
        return [_cast(each, dtype) for each in value]
    if not isinstance(value, Tensor) or value.dtype == dtype or not _is_eligible(value):
        return value
    # As in PyTorch, a trained weight is converted once for the whole autocast region.
    is_weight = value.requires_grad and value.is_leaf and not value._is_view() and value.dtype == torch.float32
    if not is_weight or is_wrapper(value) or not torch.is_autocast_cache_enabled() or torch.is_inference_mode_enabled():
        return value.to(dtype)
    if (key := (id(value), dtype)) not in _converted:
        with torch.enable_grad():
            _converted[key] = value, value.to(dtype)
    return _converted[key][1]


#: Each weight is kept beside its copy, so that its id is not used again.
_converted: dict[tuple[int, torch.dtype], tuple[Tensor, Tensor]] = {}


def _is_on() -> bool:
    return torch.is_autocast_enabled("xpu") and torch.is_autocast_enabled("cpu")


def cast_as_for(name: str, values: Sequence[Any]) -> Any:
    """An operator's arguments as autocast hands them on."""
    if not _is_on() or name not in _names_for_gpus():
        return values
    dtype = torch.get_autocast_dtype("xpu")
    if _IN_WIDEST_TYPE.fullmatch(name):
        is_narrow = all(each.dtype == dtype for each in tensors_in(values) if _is_eligible(each))
        return values if is_narrow else _cast(values, torch.float32)
    return _cast(values, dtype if _IN_LOWER_PRECISION.fullmatch(name) else torch.float32)


def _run(op: Any, is_listed: bool, *args: Any, **kwargs: Any) -> Any:
    name, is_on = op._opname, is_listed and _is_on()
    with torch._C.DisableTorchFunction():
        if not is_on or not any(map(_is_eligible, tensors_in(args))):
            pass
        elif name == "binary_cross_entropy":
            raise RuntimeError("binary_cross_entropy and BCELoss are unsafe to autocast. Use their forms with logits")
        elif not _WITH_FLOAT32_RESULT.fullmatch(name):
            args = cast_as_for(name, args)
        elif kwargs.get("dtype") is None and not any(isinstance(each, torch.dtype) for each in args):
            kwargs["dtype"] = torch.float32
        # The parts of an operator that only the CPU lists, such as cross entropy, may be on a GPU's lists.
        if not is_listed and op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd):
            return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        with torch._C._ExcludeDispatchKeyGuard(_BOTH_KEYS):
            return op(*args, **kwargs)


@functools.cache
def _listed(key: str) -> frozenset[str]:
    """PyTorch's operators that have a kernel at this key, as `name.overload`. First asked before ours are there."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return frozenset(name.removeprefix("aten::") for name in names if name.startswith("aten::"))


@functools.cache
def _names_for_gpus() -> frozenset[str]:
    return frozenset(name.partition(".")[0] for name in _listed("AutocastXPU"))


@contextlib.contextmanager
def in_this_thread() -> Iterator[None]:
    """A GPU's tensors carry autocast's dispatch key. Ours lack it, so the thread adds it."""
    torch._C._dispatch_tls_set_dispatch_key_included(DispatchKey.AutocastXPU, True)
    try:
        yield
    finally:
        torch._C._dispatch_tls_set_dispatch_key_included(DispatchKey.AutocastXPU, False)


@contextlib.contextmanager
def casting() -> Iterator[None]:
    set_enabled, set_dtype, clear_cache = (
        torch.set_autocast_enabled,
        torch.set_autocast_dtype,
        torch.clear_autocast_cache,
    )

    cpu = threading.local()  # its own settings, for when the GPU's autocast ends

    def set_both_enabled(*args: Any) -> None:
        if args[0] == "xpu" and args[1] != torch.is_autocast_enabled("xpu"):
            if args[1]:
                cpu.before = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
                set_enabled("cpu", True)
            else:
                was_enabled, dtype = getattr(cpu, "before", (False, torch.bfloat16))
                set_enabled("cpu", was_enabled)
                set_dtype("cpu", dtype)
        set_enabled(*args)

    def set_both_dtypes(device_type: str, dtype: torch.dtype) -> None:
        if device_type == "xpu" and torch.is_autocast_enabled("xpu"):
            set_dtype("cpu", dtype)
        set_dtype(device_type, dtype)

    def clear_both_caches() -> None:
        _converted.clear()
        clear_cache()

    library = torch.library.Library("aten", "IMPL")
    for_gpus = _listed("AutocastXPU")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that kernels are overridden
        for name in for_gpus | _listed("AutocastCPU"):
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            library.impl(op, functools.partial(_run, op, name in for_gpus), "AutocastXPU")
    try:
        with mock.patch.multiple(
            torch,
            set_autocast_enabled=set_both_enabled,
            set_autocast_dtype=set_both_dtypes,
            clear_autocast_cache=clear_both_caches,
        ):
            yield
    finally:
        library._destroy()
