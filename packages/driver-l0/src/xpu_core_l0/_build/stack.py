"""Finds the files of Intel's compute runtime without loading any."""

from __future__ import annotations

import hashlib
import mmap
import os
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from xpu_core import ConfigError

DRIVER = "libze_intel_gpu.so.1"
OCLOC_LIBRARY = "libocloc.so"
COMPILER = ("libigc.so.2", "libigc.so.1")
_LIBRARY_FOLDERS = ("usr/local/lib", "usr/lib/x86_64-linux-gnu", "usr/lib64", "usr/lib", "lib")
_PROGRAM_FOLDERS = ("usr/local/bin", "usr/bin", "bin")


@dataclass(frozen=True)
class Stack:
    """The system's runtime, or one unpacked under `root` with the system's behind it."""

    root: Path | None = None

    @classmethod
    def locate(cls, configured: Path | None) -> Stack:
        if configured and not configured.expanduser().is_dir():
            raise ConfigError(f"l0.stack_dir is {configured}, which is not a folder. Correct it or leave it out")
        root = (configured or Path(sys.prefix, "opt", "intel-gpu")).expanduser().absolute()
        return cls(root if root.is_dir() else None)

    def environment(self) -> dict[str, str | None]:
        """What a process needs in order to load this stack's libraries."""
        if not self.root:
            return {}
        return {"LD_LIBRARY_PATH": os.pathsep.join(map(str, [*self._own(_LIBRARY_FOLDERS), *_library_path()]))}

    def library(self, *names: str) -> Path | None:
        """The file that the dynamic linker would load for the first of `names` that a folder has."""
        for folder in (*self._own(_LIBRARY_FOLDERS), *_library_path(), *_system_folders()):
            for name in names:
                if os.path.isfile(folder / name):
                    return (folder / name).resolve()
        return None

    def ocloc(self) -> Path | None:
        # Newer packages install it as ocloc-VERSION, and leave the plain name to a script that unpacking skips.
        for folder in self._own(_PROGRAM_FOLDERS):
            for path in sorted(folder.glob("ocloc*")):
                return path
        found = shutil.which("ocloc")
        return Path(found) if found else None

    def _own(self, folders: tuple[str, ...]) -> list[Path]:
        return [self.root / folder for folder in folders if (self.root / folder).is_dir()] if self.root else []


def fingerprint(*files: Path) -> str:
    """Text that changes when any of the files is replaced."""
    marks = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return hashlib.sha256(repr(marks).encode()).hexdigest()[:16]


def version(runtime: Path, compiler: Path) -> str:
    """Text that is the same on every machine with these releases. Not all builds put a version in the file's name."""
    return f"{runtime.name}, {compiler.name} ({compiler.stat().st_size} bytes)"


def mentions(file: Path, text: str) -> bool:
    with file.open("rb") as stream:
        if not os.fstat(stream.fileno()).st_size:
            return False
        with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(text.encode()) >= 0


def _library_path() -> list[Path]:
    return [Path(entry) for entry in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if entry]


def _system_folders() -> Iterator[Path]:
    for listing in sorted(Path("/etc/ld.so.conf.d").glob("*.conf")):
        if os.access(listing, os.R_OK):
            yield from (Path(line) for line in listing.read_text(errors="replace").split("\n") if line.startswith("/"))
    yield from (Path("/", folder) for folder in _LIBRARY_FOLDERS)
