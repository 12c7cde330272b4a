"""The shim for whichever libsycl PyTorch has loaded."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import os
import re
from pathlib import Path

from xpu_core import LaunchError, MissingComponentError

_MAJORS = (8, 9)
_ERROR_BYTES = 512
_REBUILD = (
    "Install a released wheel of xpu-core-driver-l0, or reinstall it with g++, Python's headers and PyTorch's xpu "
    'build in place. Until then, activate(launcher="triton") keeps Triton\'s own launcher'
)


class Shim:
    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(os.fspath(path))
        self.submit_address = ctypes.cast(self._library.xpu_core_submit, ctypes.c_void_p).value

    def native_handles(self, queue: int) -> tuple[int, int]:
        """The Level Zero context and device behind a queue."""
        context, device = ctypes.c_void_p(), ctypes.c_void_p()
        self._call("native_handles", queue, ctypes.addressof(context), ctypes.addressof(device))
        return context.value or 0, device.value or 0

    def wrap(self, queue: int, module: int, kernel: int) -> int:
        wrapped = ctypes.c_void_p()
        self._call("wrap", queue, module, kernel, ctypes.addressof(wrapped))
        return wrapped.value or 0

    def unwrap(self, wrapped: int) -> None:
        self._call("unwrap", wrapped)

    def is_captured(self, wrapped: int) -> bool:
        """Whether a graph has recorded a launch of the kernel."""
        return bool(self._library.xpu_core_is_captured(ctypes.c_void_p(wrapped)))

    def _call(self, name: str, *addresses: int) -> None:
        error = ctypes.create_string_buffer(_ERROR_BYTES)
        if getattr(self._library, f"xpu_core_{name}")(*map(ctypes.c_void_p, addresses), error):
            raise LaunchError(f"SYCL refused: {error.value.decode(errors='replace')}")


@functools.cache
def shim() -> Shim:
    """Raises `MissingComponentError` if this installation cannot launch on SYCL queues."""
    if not importlib.util.find_spec("xpu_core_l0._native"):
        raise MissingComponentError(f"xpu-core-driver-l0 was built without its native launcher. {_REBUILD}")
    loaded = {int(major) for major in re.findall(rb"/libsycl\.so\.(\d+)", Path("/proc/self/maps").read_bytes())}
    if len(loaded) != 1 or not loaded <= set(_MAJORS):
        found = " and ".join(f"libsycl.so.{major}" for major in sorted(loaded)) or "no libsycl"
        raise MissingComponentError(
            f"This process has loaded {found}, and the driver needs one of libsycl.so.8 and libsycl.so.9. "
            'Use a PyTorch built with oneAPI 2025 or 2026, or activate(launcher="triton")'
        )
    path = Path(__file__).with_name(f"_sycl{min(loaded)}.so")
    if not path.exists():
        raise MissingComponentError(f"xpu-core-driver-l0 was built without libsycl.so.{min(loaded)}'s shim. {_REBUILD}")
    try:
        return Shim(path)
    except OSError as error:
        raise MissingComponentError(f"{path.name} does not fit this libsycl ({error}). {_REBUILD}") from None
