"""Finds the copies of Intel's compute runtime on this machine, without loading any.

A *stack* is one copy: the graphics compiler (IGC), the Level Zero driver and the offline compiler, ocloc.
"""

from __future__ import annotations

import hashlib
import mmap
import os
import re
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import platformdirs

from xpu_core import ConfigError
from xpu_core_l0._settings import Settings

DRIVER = "libze_intel_gpu.so.1"
OCLOC_LIBRARY = "libocloc.so"
COMPILER = ("libigc.so.2", "libigc.so.1")
INSTALL = "Run: xpu-core compiler install"
#: An installed stack brings the C library that it needs, in a folder named with this prefix and the version.
GLIBC_PREFIX = "glibc-"
_LINKER = "ld-linux-x86-64.so.2"
_LIBRARY_FOLDERS = ("usr/local/lib", "usr/lib/x86_64-linux-gnu", "usr/lib64", "usr/lib", "lib")
_PROGRAM_FOLDERS = ("usr/local/bin", "usr/bin", "bin")


@dataclass(frozen=True)
class Stack:
    """The system's stack, or one unpacked under `root`. Libraries that `root` lacks come from the system."""

    root: Path | None = None
    name: str = field(default="system", compare=False)

    @property
    def compiler(self) -> Path | None:
        return self.library(*COMPILER)

    def library(self, *names: str) -> Path | None:
        """The file that the dynamic linker would load for the first of `names` that a folder has."""
        for folder in (*self._own(_LIBRARY_FOLDERS), *_library_path(), *_system_folders()):
            for name in names:
                if os.path.isfile(folder / name):
                    return (folder / name).resolve()
        return None

    def ocloc(self) -> Path | None:
        # Newer packages install `ocloc-VERSION`. The plain name is a link made by an install script, which we do not
        # run.
        for folder in self._own(_PROGRAM_FOLDERS):
            for path in sorted(folder.glob("ocloc*")):
                return path
        found = shutil.which("ocloc")
        return Path(found) if found else None

    def version(self) -> str:
        compiler = self.compiler
        return version(self.library(DRIVER, OCLOC_LIBRARY) or compiler, compiler) if compiler else "no compiler"

    def environment(self) -> dict[str, str | None]:
        """The variables that a program needs to load this stack's libraries, unless `linker()` takes care of that."""
        return {"LD_LIBRARY_PATH": self._search_path()} if self.root and not self.linker() else {}

    def linker(self) -> list[str]:
        """The command prefix that runs a program on the stack's own C library. Empty if the system's is new enough."""
        found = next((folder / _LINKER for folder in self._folders() if (folder / _LINKER).exists()), None)
        return [str(found), "--library-path", self._search_path()] if found else []

    def python(self) -> list[str]:
        """The command that starts this interpreter through `linker()`. Empty if none is needed."""
        linker = self.linker()
        # The real path lets the interpreter find its libraries, and `--argv0` lets it find its virtual environment.
        return [*linker, "--argv0", sys.executable, os.path.realpath(sys.executable)] if linker else []

    def _search_path(self) -> str:
        return os.pathsep.join(map(str, [*self._folders(), *_library_path()]))

    def _folders(self) -> list[Path]:
        running = _numbers(os.confstr("CS_GNU_LIBC_VERSION") or "")
        copies = self.root.glob(f"{GLIBC_PREFIX}*") if self.root else ()
        # An equal version counts too: this process may itself be running on that copy.
        newer = [f"{copy.name}/usr/lib/x86_64-linux-gnu" for copy in copies if _numbers(copy.name) >= running]
        return self._own((*newer, *_LIBRARY_FOLDERS))

    def _own(self, folders: tuple[str, ...]) -> list[Path]:
        return [self.root / folder for folder in folders if (self.root / folder).is_dir()] if self.root else []


def store_folder() -> Path:
    return platformdirs.user_data_path("xpu-core") / "compilers"


def installed() -> list[Stack]:
    """The stacks that `xpu-core compiler install` has unpacked."""
    return [Stack(root, root.name) for root in sorted(store_folder().glob("[!.]*")) if root.is_dir()]


def available(settings: Settings) -> list[Stack]:
    """One stack for each distinct compiler: that of `stack_dir` first, then from newest to oldest."""
    named = settings.stack_dir and settings.stack_dir.expanduser().absolute()
    if named and not named.is_dir():
        raise ConfigError(f"l0.stack_dir is {settings.stack_dir}, which is not a folder. Correct it or leave it out")
    named_stack = Stack(named, "stack_dir") if named else None
    own = (named_stack, Stack()) if named_stack else (Stack(),)
    by_compiler: dict[Path, Stack] = {}
    for stack in (*own, *installed()):
        if compiler := stack.compiler:
            by_compiler.setdefault(compiler, stack)
    order = sorted(by_compiler, key=lambda file: (by_compiler[file] is named_stack, _numbers(file.name)), reverse=True)
    return [by_compiler[file] for file in order]


def allowed(settings: Settings) -> list[Stack]:
    """The stacks that the settings allow to build, in order of preference."""
    stacks = available(settings)
    if settings.compiler is None:
        return stacks
    if chosen := [stack for stack in stacks if stack.name == settings.compiler]:
        return chosen
    names = ", ".join(stack.name for stack in stacks) or f"none. {INSTALL}"
    raise ConfigError(f"l0.compiler is {settings.compiler}, which is not on this machine. There are: {names}")


def loaded() -> Stack:
    """The stack whose driver this process has loaded: the system's, unless it was pointed to an installed one."""
    mapped = Path("/proc/self/maps").read_bytes()
    return next((stack for stack in installed() if os.fsencode(stack.library(DRIVER) or "\0") in mapped), Stack())


def fingerprint(*files: Path) -> str:
    """Text that changes when any of the files is replaced."""
    marks = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return hashlib.sha256(repr(marks).encode()).hexdigest()[:16]


def version(runtime: Path, compiler: Path) -> str:
    """A name for the releases that is the same on every machine. Reports and tuning files store it.

    Some builds of the compiler have only an interface version in their file name, so the file size is added.
    """
    number = "".join(re.findall(r"\.so\.([\d.]*\d)", compiler.name))
    if number == "1.0.1" or number.count(".") < 2:
        number = f"{number.partition('.')[0]} (build {compiler.stat().st_size:x})"
    driver = runtime.name.partition("libze_intel_gpu.so.")[2]
    return f"IGC {number}, " + (f"Level Zero driver {driver}" if driver else "ocloc")


def mentions(file: Path, text: str) -> bool:
    """Whether a binary file contains the text."""
    with file.open("rb") as stream:
        if not os.fstat(stream.fileno()).st_size:
            return False
        with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(text.encode()) >= 0


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _library_path() -> list[Path]:
    return [Path(entry) for entry in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if entry]


def _system_folders() -> Iterator[Path]:
    for listing in sorted(Path("/etc/ld.so.conf.d").glob("*.conf")):
        if os.access(listing, os.R_OK):
            yield from (Path(line) for line in listing.read_text(errors="replace").split("\n") if line.startswith("/"))
    yield from (Path("/", folder) for folder in _LIBRARY_FOLDERS)
