"""Which bytes of a tensor nothing has written.

PyTorch's allocator fills new memory with a pattern of four bytes, and a word that still holds it counts as unwritten.
One or two bytes of the pattern are ordinary values, though. So for tensors of 8-bit and 16-bit elements a ledger
follows the writes of PyTorch's operators and of kernels.
"""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from xpu_core import MissingComponentError
from xpu_core_cpu._checks.operands import Array, Operand

#: It is a NaN as a float32.
_PATTERN = 0x7FED_BEEF
#: Among this many random integers, one that equals the pattern by chance is too likely.
_MANY_WORDS = 4096
_ALLOCATING = frozenset(
    f"aten::{name}" for name in ["empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"]
)

#: For each storage that is followed: its address, and whether each of its bytes is unwritten.
_ledger: weakref.WeakKeyDictionary[Any, tuple[int, Array]] = weakref.WeakKeyDictionary()


class _FollowWrites(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def is_infra_mode(cls) -> bool:
        """With this and the next, `torch.compile` works as it does without the mode."""
        return True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Emulation would take one of PyTorch's operators for the program's own call, and its `cpu` for the host.
        is_aten = getattr(function, "namespace", "") == "aten"
        with torch._C.DisableTorchFunction() if is_aten else contextlib.nullcontext():
            result = function(*args, **kwargs or {})
        if schema := getattr(function, "_schema", None):
            with torch._C.DisableTorchFunction():
                if schema.name in _ALLOCATING and _is_plain(result) and result.itemsize < 4:
                    storage = result.untyped_storage()
                    _ledger[storage] = storage.data_ptr(), numpy.ones(storage.nbytes(), bool)
                elif _ledger and schema.is_mutable:
                    for tensor in _written_by(schema, args, kwargs or {}):
                        _record_write(tensor)
        return result


def _is_plain(value: Any) -> bool:
    is_tensor = type(value) in (torch.Tensor, torch.nn.Parameter)
    return is_tensor and value.is_cpu and value.layout == torch.strided and torch._C._has_storage(value)


def _written_by(schema: Any, args: Any, kwargs: Any) -> Iterator[Any]:
    for at, argument in enumerate(schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            value = args[at] if at < len(args) else kwargs.get(argument.name)
            yield from filter(_is_plain, value if isinstance(value, list | tuple) else [value])


def _record_write(tensor: Any) -> None:
    """All of the view counts as written, also where an operator such as `index_put_` writes only a part."""
    storage, size = tensor.untyped_storage(), tensor.itemsize
    if (flags := _flags_of(storage)) is not None and tensor.numel():
        strides = [*(stride * size for stride in tensor.stride()), 1]
        numpy.ndarray((*tensor.shape, size), bool, flags, tensor.storage_offset() * size, strides)[...] = False
        if not flags.any():
            _ledger.pop(storage, None)


def _flags_of(storage: Any) -> Array | None:
    address, flags = _ledger.get(storage, (None, None))
    return flags if flags is not None and (address, len(flags)) == (storage.data_ptr(), storage.nbytes()) else None


@contextlib.contextmanager
def following_new_tensors() -> Iterator[None]:
    try:  # the allocator has a switch for the pattern, which Python cannot reach otherwise
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
        switch = ctypes.c_bool.in_dll(library, "FLAGS_caffe2_cpu_allocator_do_junk_fill")
    except (OSError, ValueError) as error:
        raise MissingComponentError(f"This PyTorch cannot mark new memory ({error}). Leave out uninit") from None
    was, switch.value = switch.value, True
    try:
        with _FollowWrites():  # type: ignore[no-untyped-call]
            yield
    finally:
        switch.value = was
        _ledger.clear()


def ledger_of(operand: Operand) -> Array | None:
    """The ledger's own flags for the operand's bytes, if its storage is followed."""
    storage = operand.tensor.untyped_storage()
    if (flags := _flags_of(storage)) is None:
        return None
    start = operand.start - storage.data_ptr()
    return flags[start : start + operand.size_bytes]


def unwritten_bytes(operand: Operand) -> Array | None:
    """A boolean for each of the operand's bytes, or None if all have been written."""
    if (flags := ledger_of(operand)) is not None:
        pattern = numpy.roll(numpy.array([_PATTERN], "<u4").view(numpy.uint8), -operand.start % 4)
        if not (flags & (operand.memory != numpy.resize(pattern, len(flags)))).any():
            return flags.copy() if flags.any() else None
        # Something unseen has written there, such as NumPy or another thread.
        _ledger.pop(operand.tensor.untyped_storage(), None)
    skipped = -operand.start % 4
    aligned = operand.memory[skipped:]
    words = aligned[: len(aligned) // 4 * 4].view(numpy.uint32) == _PATTERN
    if len(words) > _MANY_WORDS and operand.dtype.name not in ("float32", "float16", "bfloat16"):
        words &= numpy.roll(words, 1) | numpy.roll(words, -1)
    if not words.any():
        return None
    found = numpy.zeros(operand.size_bytes, bool)
    found[skipped : skipped + 4 * len(words)] = words.repeat(4)
    return found
