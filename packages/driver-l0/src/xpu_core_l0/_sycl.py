"""The Python side of _host/sycl_shim.cpp, which submits Level Zero kernels to PyTorch's SYCL queues."""

from __future__ import annotations

import ctypes
import threading

from xpu_core import LaunchError, MissingComponentError, Workers
from xpu_core_l0._host import loading

_ERROR_BYTES = 512
_UNCACHED = Workers(1, 600)


class Shim:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self.submit_address = ctypes.cast(self._library.xpu_core_submit, ctypes.c_void_p).value

    def native_handles(self, queue: int) -> tuple[int, int]:
        """The Level Zero context and device behind a queue."""
        context, device = ctypes.c_void_p(), ctypes.c_void_p()
        self._call("native_handles", queue, ctypes.addressof(context), ctypes.addressof(device))
        return context.value or 0, device.value or 0

    def wrap(self, queue: int, module: int, kernel: int) -> int:
        """Make a SYCL kernel of a Level Zero one, and return its address. Free it with `unwrap`."""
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


_outcome: Shim | str | None = None
_lock = threading.Lock()


def shim(workers: Workers = _UNCACHED) -> Shim:
    """The process's shim. If it cannot be loaded, this and every later call raise `MissingComponentError`.

    `workers` compile any native part that the package lacks. A runtime's workers also cache the result.
    """
    global _outcome
    if _outcome is None:
        with _lock:
            try:
                _outcome = _outcome or Shim(loading.load(workers))
            except MissingComponentError as error:
                _outcome = str(error)
    if isinstance(_outcome, str):
        raise MissingComponentError(_outcome)
    return _outcome
