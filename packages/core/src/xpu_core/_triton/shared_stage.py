"""Runs Triton's costliest stage, to LLVM IR, once for all builds that reach it with the same IR.

A kernel's register modes, and configs that differ only in `num_stages`, mostly do. This runs in a worker.
"""

from __future__ import annotations

import functools
import inspect
import json
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from xpu_core._build.cache import Cache
from xpu_core._build.keys import key_of
from xpu_core._triton.math_library import linking_extracts

#: Options that earlier stages have already turned into IR, unless this Triton's stage names them.
_SPENT_OPTIONS = ("grf_mode", "num_stages")


def to_llvm_once(
    stage: Callable[[Any, dict[str, Any]], Any],
    module: Any,
    metadata: dict[str, Any],
    backend: Any,
    sharing: Mapping[str, Any],
) -> Any:
    """`stage(module, metadata)`. `sharing` has the cache's `folder` and `max_bytes`, and a `key` for all else."""
    kind: type = type(backend)
    before, spent = _plain(metadata), _spent_options(kind)
    key = key_of(sharing["key"], str(module), {name: value for name, value in before.items() if name not in spent})
    cache = _cache(sharing["folder"], sharing["max_bytes"])
    # Not `fetch`: to wait for another worker's result would take as long as to make it.
    if entry := cache.get("stage", key):
        metadata.update(entry[0])
        return zlib.decompress(entry[1]).decode()
    with linking_extracts(module.context, cache, sharing["key"]):
        code = stage(module, metadata)
    if isinstance(code, str):
        changes = {name: value for name, value in _plain(metadata).items() if before.get(name, ...) != value}
        cache.put("stage", key, (changes, zlib.compress(code.encode(), 1)))
    return code


def _plain(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(metadata, default=str))  # type: ignore[no-any-return]


@functools.cache
def _cache(folder: str, max_bytes: int) -> Cache:
    return Cache(Path(folder), max_bytes)


@functools.cache
def _spent_options(backend: type) -> list[str]:
    methods = [
        getattr(base, name) for base in backend.__mro__ for name in vars(base) if "llir" in name or "llvm" in name
    ]
    source = "".join(inspect.getsource(method) for method in methods if inspect.isroutine(method))
    return [name for name in _SPENT_OPTIONS if source and name not in source]
