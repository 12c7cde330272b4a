"""Cache keys. Each is a hash of an entry's inputs and of the code that makes the entry from them.

No entry has a revision number to raise by hand: `code_of` notices any edit, upgrade or reinstall.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import json
import uuid
from collections.abc import Iterable
from pathlib import Path

_LARGEST_READ_BYTES = 1 << 20


def key_of(*parts: object) -> str:
    """A hash of bytes, dataclasses and values that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=_plain).encode()).hexdigest()


def unique_key() -> str:
    """A random part for a key whose inputs cannot be hashed, so that no other run finds the entry."""
    return uuid.uuid4().hex


@functools.cache
def code_of(name: str, *patterns: str) -> str:
    """A hash of a module, or of a package's files that match `patterns`: by default, all its Python."""
    spec = importlib.util.find_spec(name)
    if spec and spec.submodule_search_locations:
        folders = map(Path, spec.submodule_search_locations)
        files = [path for folder in folders for pattern in patterns or ["**/*.py"] for path in folder.glob(pattern)]
    else:
        files = [Path(spec.origin)] if spec and spec.origin else []
    files = [path for path in files if path.is_file()]
    return _hash_files(sorted(files)) if files else unique_key()


def _hash_files(paths: Iterable[Path]) -> str:
    """A large file is hashed by its size and time, as reading a compiler's library would slow every start."""
    parts: list[object] = []
    for path in paths:
        status = path.stat()
        is_large = status.st_size > _LARGEST_READ_BYTES
        parts.append([path.name, (status.st_size, status.st_mtime_ns) if is_large else path.read_bytes()])
    return key_of(parts)


def _plain(value: object) -> object:
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    return sorted(value) if isinstance(value, frozenset) else vars(value)
