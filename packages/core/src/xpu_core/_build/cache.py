"""The disk cache. It holds code that gets run, so it is private to its user, checksummed and never pickled.

An entry is one file: SHA-256 of the file's name and the rest, a line of JSON, then raw bytes.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import logging
import os
import shutil
import stat
import struct
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from xpu_core._build.keys import key_of
from xpu_core._model.errors import CacheError

_log = logging.getLogger("xpu_core")
_FOLDER = "xpu-core-1"  # the number is the format
_LOCK_FILE = "lock"
_DIGEST_BYTES = 32
_F_OFD_SETLKW = 38  # a Python that was built for an old C library lacks the name

Entry = tuple[Any, bytes]


class Cache:
    """Entries by kind and key, least recently used out first. A cache that cannot be written costs only time."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.root = folder / _FOLDER
        self.max_bytes = max_bytes
        #: Why the last write failed, for the report.
        self.problem: str | None = None
        self._room_bytes = 0  # how much may be written before the folder's size is checked again
        self._trimming = threading.Lock()
        with self._tolerant():
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._check_private()

    def fetch(self, kind: str, key: str, make: Callable[[], Entry]) -> Entry:
        """The entry, made by `make` if need be. Of all threads and processes that miss at once, one makes it."""
        entry = self.get(kind, key)
        if entry is None:
            with self.locked(kind, key):
                entry = self.get(kind, key)
                if entry is None:
                    entry = make()
                    self.put(kind, key, entry)
        return entry

    def get(self, kind: str, key: str) -> Entry | None:
        path = self.root / f"{key}.{kind}"
        try:
            with path.open("rb") as file:
                if not _is_private(os.fstat(file.fileno())):
                    return None
                digest, body = file.read(_DIGEST_BYTES), file.read()
        except OSError:
            return None
        if digest != _checksum(path, body):
            _log.debug("The cache entry %s is damaged and will be made again", path)
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        header, _, data = body.partition(b"\n")
        return json.loads(header), data

    def put(self, kind: str, key: str, entry: Entry) -> None:
        path = self.root / f"{key}.{kind}"
        body = json.dumps(entry[0]).encode() + b"\n" + entry[1]
        with self._tolerant():
            self.write(path, _checksum(path, body) + body)

    def write(self, path: Path, content: bytes) -> None:
        """Put a file into the cache folder in one step. Raises `OSError`."""
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = self.root / f"{uuid.uuid4().hex}.draft"
        try:
            with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(content)
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)
        self._room_bytes -= len(content)
        if self._room_bytes < 0:
            self._trim()

    @contextlib.contextmanager
    def locked(self, kind: str, key: str) -> Iterator[None]:
        """Lock the key's byte of the lock file. This excludes threads as well as processes, until its holder dies."""
        offset = int(key_of(kind, key)[:15], 16)
        with contextlib.ExitStack() as stack:
            with self._tolerant():
                file = os.open(self.root / _LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o600)
                stack.callback(os.close, file)
                _set_lock(file, fcntl.F_WRLCK, offset)
                stack.callback(_set_lock, file, fcntl.F_UNLCK, offset)  # a forked child may still have the file open
            yield

    def files(self) -> list[tuple[Path, os.stat_result]]:
        """All entries, reproducers and abandoned drafts."""
        found = []
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            for entry in os.scandir(self.root):
                with contextlib.suppress(FileNotFoundError):
                    if entry.name != _LOCK_FILE:
                        found.append((Path(entry.path), entry.stat()))
        return found

    def clear(self) -> None:
        try:
            for path, status in self.files():
                shutil.rmtree(path) if stat.S_ISDIR(status.st_mode) else path.unlink(missing_ok=True)
        except OSError as error:
            raise CacheError(f"Cannot clear {self.root}: {error.strerror}. Check its permissions") from None

    def _trim(self) -> None:
        if not self._trimming.acquire(blocking=False):
            return
        try:
            files = sorted(self.files(), key=lambda file: file[1].st_mtime_ns)
            total = sum(status.st_size for _, status in files)
            slack = self.max_bytes // 10
            for path, status in files:
                if total <= self.max_bytes - slack:
                    break
                path.unlink(missing_ok=True)
                total -= status.st_size
            self._room_bytes = slack
        finally:
            self._trimming.release()

    def _check_private(self) -> None:
        try:
            status = self.root.stat()
        except OSError:
            return
        if status.st_uid != os.geteuid():
            raise CacheError(
                f"The cache {self.root} belongs to another user, who could put code in it. "
                "Set XPU_CORE_CACHE_DIR to a folder of your own"
            )
        if status.st_mode & 0o077:
            with self._tolerant():
                self.root.chmod(stat.S_IMODE(status.st_mode) & 0o700)

    @contextlib.contextmanager
    def _tolerant(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.problem = f"The cache {self.root} cannot be written ({error.strerror}), so builds are not kept."
            _log.debug(self.problem)


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _checksum(path: Path, body: bytes) -> bytes:
    digest = hashlib.sha256(path.name.encode())
    digest.update(body)
    return digest.digest()


def _set_lock(file: int, kind: int, offset: int) -> None:
    fcntl.fcntl(file, _F_OFD_SETLKW, struct.pack("hhqqi4x", kind, os.SEEK_SET, offset, 1, 0))
