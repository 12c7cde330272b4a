"""Level Zero's loader library, with every status checked."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from xpu_core import LaunchError, MissingComponentError
from xpu_core_l0._ze import api

LIBRARY = "libze_loader.so.1"
INSTALL = (
    "Install Intel's current compute runtime on the system "
    "(on Debian and Ubuntu: libze-intel-gpu1, libze1 and intel-ocloc)"
)

_Struct = TypeVar("_Struct", bound=api.Tagged)


class ZeError(LaunchError):
    """A Level Zero call returned something other than success."""

    def __init__(self, call: str, code: int, log: str = "") -> None:
        super().__init__(call, code, log)
        self.call, self.code, self.log = call, code, log

    def __str__(self) -> str:
        return f"{self.call} returned {result_name(self.code)}"


def result_name(code: int) -> str:
    try:
        return f"ZE_RESULT_{api.Result(code).name} ({code:#x})"
    except ValueError:
        return f"{code:#x}, a code that is newer than this driver"


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(LIBRARY)
    except OSError as error:
        raise MissingComponentError(f"Level Zero's loader cannot be loaded ({error}). {INSTALL}") from None


@functools.cache
def _function(name: str) -> Callable[..., int]:
    function = _library()[name]
    function.argtypes = [api.PARAMETER_TYPES[letter] for letter in api.FUNCTIONS[name]]
    function.restype = ctypes.c_uint32
    return function


def address_of(name: str) -> int:
    """A function's address, for native code to call."""
    return ctypes.cast(_library()[name], ctypes.c_void_p).value or 0


def call(name: str, *args: Any) -> None:
    """Call a function, passing structures and output values by reference."""
    by_reference = (ctypes.Structure, ctypes.c_void_p, ctypes.c_uint32, ctypes.c_size_t)
    code = _function(name)(*(ctypes.byref(arg) if isinstance(arg, by_reference) else arg for arg in args))
    if code:
        raise ZeError(name, code)


def create(name: str, *args: Any) -> int:
    """Call a function whose last parameter receives a handle."""
    handle = ctypes.c_void_p()
    call(name, *args, handle)
    return handle.value or 0


def query(name: str, handle: int, kind: type[_Struct]) -> _Struct:
    properties = kind()
    call(name, handle, properties)
    return properties


def query_all(name: str, handle: int, kind: type[_Struct]) -> list[_Struct]:
    count = ctypes.c_uint32()
    call(name, handle, count, None)
    items = (kind * count.value)(*(kind() for _ in range(count.value)))
    call(name, handle, count, items)
    return list(items)


def handles(name: str, *owner: int) -> list[int]:
    count = ctypes.c_uint32()
    call(name, *owner, count, None)
    items = (ctypes.c_void_p * count.value)()
    call(name, *owner, count, items)
    return list(items)


def read_bytes(name: str, handle: int) -> bytes:
    size = ctypes.c_size_t()
    call(name, handle, size, None)
    buffer = ctypes.create_string_buffer(size.value)
    call(name, handle, size, buffer)
    return buffer.raw
