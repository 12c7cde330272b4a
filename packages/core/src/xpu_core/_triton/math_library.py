"""Links a kernel with an extract of Triton's math library, whose reading is most of the time that a small kernel takes.

The extract has the functions that the kernel calls, and the library's own metadata, so the result is the same.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from triton._C.libtriton import llvm

from xpu_core._build.cache import Cache, Entry
from xpu_core._build.keys import key_of
from xpu_core._build.memory_file import memory_file
from xpu_core._triton.passes import parse_module
from xpu_core._triton.replacing import replaced

_to_module = llvm.to_module  # during a stage, `steering` may have put an edit of the kernel in its place


def linking_extracts(context: Any, cache: Cache, key: str) -> contextlib.AbstractContextManager[None]:
    """Around Triton's stage to LLVM IR. `context` is the kernel's, and `key` tells Tritons apart."""
    stock = llvm.link_extern_libs

    def link(module: Any, paths: Sequence[str]) -> None:
        if len(paths) != 1 or not Path(paths[0]).is_file():  # a user's libraries may call each other
            stock(module, paths)
            return
        library, digest = _read(paths[0], Path(paths[0]).stat().st_mtime_ns)
        missing = (each.name for each in module.get_functions() if each.is_declaration())
        names = sorted(name for name in missing if not _is_built_in(name) and name.encode() in library)
        make = functools.partial(_extract, names, lambda caller: stock(caller, paths), context)
        with open(memory_file("extract.ll"), "wb") as file:  # Triton links files only
            file.write(cache.fetch("library", key_of(key, digest, names), make)[1])
            file.flush()
            stock(module, [f"/proc/self/fd/{file.fileno()}"])

    return replaced(llvm, "link_extern_libs", link)


@functools.cache
def _read(path: str, modified: int) -> tuple[bytes, str]:
    library = Path(path).read_bytes()
    return library, key_of(library)


def _is_built_in(name: str) -> bool:
    return name.startswith("llvm.") or "__spirv_" in name


def _extract(names: Sequence[str], link: Callable[[Any], None], context: Any) -> Entry:
    """The text of a module that declares these functions, once it is linked with the library."""
    declarations = "\n".join(f'llvm.func @"{name}"()' for name in names)
    owner = llvm.context()
    module = _to_module(parse_module(f"module {{\n{declarations}\n}}", context), owner)
    link(module)
    text = str(module)
    del module  # before its context
    for name in map(re.escape, names):  # linking has made them private
        text = re.sub(rf'^define internal (?=[^@\n]*@"?{name}"?\()', "define dso_local ", text, flags=re.MULTILINE)
    return None, text.encode()
