"""Files that need no folder."""

from __future__ import annotations

import ctypes
import os

_MFD_CLOEXEC = 1


def memory_file(name: str) -> int:
    """`os.memfd_create`, which the Pythons of conda and uv lack, as they are built for an old C library."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
