"""Loads the C launcher and the SYCL shim: the package's binaries if they are usable, else ones compiled on demand.

Installing cannot always build them: pip may isolate the build from the environment, reuse a wheel that was built for
another, or install PyTorch and its libsycl afterwards.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib.machinery
import importlib.util
import os
import platform
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from xpu_core import BuildError, MissingComponentError, Workers
from xpu_core_l0._build.stack import fingerprint, mentions
from xpu_core_l0._host import recipes

_Loaded = TypeVar("_Loaded")
_MODULE = "xpu_core_l0._native"
_PACKAGE = Path(__file__).parents[1]


def load(workers: Workers) -> ctypes.CDLL:
    """Make `xpu_core_l0._native` importable, and return the shim for the libsycl that PyTorch has loaded."""
    major, library = _loaded_sycl()
    if _MODULE not in sys.modules:
        sys.modules[_MODULE] = _load_or_compile("the native launcher", recipes.LAUNCHER, _import, workers, {}, "")
    what, request = f"the shim for libsycl.so.{major}", {"major": major, "library": str(library)}
    return _load_or_compile(what, recipes.shim_name(major), ctypes.CDLL, workers, request, fingerprint(library))


def _loaded_sycl() -> tuple[int, Path]:
    """The major version and the path of the libsycl in this process."""
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    loaded = {int(major): Path(path) for path, major in re.findall(r" (/.*/libsycl\.so\.(\d+)[\d.]*)", maps)}
    if not loaded:
        raise MissingComponentError("this process has loaded no libsycl. Use PyTorch's xpu build, 2.7 or later")
    if len(loaded) > 1:
        raise MissingComponentError(
            f"this process has loaded both {' and '.join(map(str, loaded.values()))}. "
            "Use only libraries that were built for PyTorch's version of oneAPI"
        )
    major, library = loaded.popitem()
    if not library.exists():
        raise MissingComponentError(f"{library} was removed after it was loaded. Start the program again")
    return major, library


def _load_or_compile(
    what: str, name: str, load_file: Callable[[str], _Loaded], workers: Workers, request: Mapping[str, Any], key: str
) -> _Loaded:
    own, digest = _PACKAGE / name, recipes.source_digest()
    if own.exists() and mentions(own, digest):
        with contextlib.suppress(ImportError, OSError):  # it was built for a later libsycl or C library
            return load_file(str(own))
    try:
        key = f"{digest} {key} {platform.machine()} {os.confstr('CS_GNU_LIBC_VERSION')}"
        binary = workers.run(f"{recipes.__name__}:in_worker", request, cache_key=key).data
    except BuildError as error:
        raise MissingComponentError(
            f"{what} must be compiled, and {error.cause}, or install a wheel of xpu-core-driver-l0 that has it"
        ) from None
    try:
        return load_file(_in_memory(name, binary))
    except (ImportError, OSError) as error:
        raise MissingComponentError(
            f"{what} was compiled, and does not load ({error}). "
            "Name the system's own compilers in CC and CXX, and run `xpu-core cache clear`"
        ) from None


def _in_memory(name: str, binary: bytes) -> str:
    """Put a library in a memory file and return its path, so that no writable and executable folder is needed."""
    # The Pythons of conda and uv lack os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), 1)  # MFD_CLOEXEC
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    # Never closed: the dynamic linker identifies libraries by path, so the descriptor must not be reused.
    with open(descriptor, "wb", closefd=False) as file:
        file.write(binary)
    return f"/proc/self/fd/{descriptor}"


def _import(path: str) -> Any:
    loader = importlib.machinery.ExtensionFileLoader(_MODULE, path)
    return importlib.util.module_from_spec(importlib.machinery.ModuleSpec(_MODULE, loader, origin=path))
