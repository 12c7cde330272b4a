"""The folder of installed compilers. Each is added or removed by one rename, so none is ever seen half there."""

from __future__ import annotations

import contextlib
import fcntl
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from xpu_core import ConfigError, MissingComponentError
from xpu_core_l0._build import ocloc
from xpu_core_l0._build.stack import GLIBC_PREFIX, Stack, installed, store_folder
from xpu_core_l0._install import archive


def install(mirrors: Sequence[str], keyring: Path) -> Stack:
    """Fetch the current compiler from the first of the mirrors that has it, unless it is installed."""
    with _scratch() as scratch:
        source = _first_usable(mirrors, keyring, scratch / "apt")
        name = f"{source.version(archive.RUNTIME)}-igc{source.version(archive.COMPILER)}"
        stack, draft = Stack(store_folder() / name, name), scratch / "tree"
        if stack in installed():
            return stack
        packages = source.download()
        draft.mkdir()
        for number, package in enumerate(packages, 1):
            package_name, version = package.name.split("_")[:2]
            print(f"Unpacking {package_name} ({number} of {len(packages)})", file=sys.stderr, flush=True)
            is_glibc = package_name == "libc6"
            archive.unpack(package, draft / f"{GLIBC_PREFIX}{version.partition('-')[0]}" if is_glibc else draft)
        if refusal := ocloc.refusal(Stack(draft), "bmg"):
            raise MissingComponentError(f"The compiler from {source.name} does not work here: {refusal}")
        draft.rename(store_folder() / name)
    return stack


def remove(name: str) -> None:
    with _scratch() as scratch:
        names = [stack.name for stack in installed()]
        if name not in names:
            raise ConfigError(f"No compiler named {name!r} is installed. Installed are: {', '.join(names) or 'none'}")
        (store_folder() / name).rename(scratch / "tree")


def _first_usable(mirrors: Sequence[str], keyring: Path, folder: Path) -> archive.Archive:
    failures = []
    for mirror in mirrors:
        source = archive.Archive(folder, mirror, keyring)
        print(f"Reading Debian {archive.SUITE} at {source.name}", file=sys.stderr, flush=True)
        try:
            source.update()
        except MissingComponentError as error:
            failures.append(str(error).strip())
        else:
            return source
    raise MissingComponentError("\n".join(failures))


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    """An empty work folder, under a lock. Anything that a killed process left in it is deleted first."""
    scratch = store_folder() / ".partial"
    try:
        store_folder().mkdir(parents=True, exist_ok=True)
        with (store_folder() / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir(mode=0o700)
            try:
                yield scratch
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    except OSError as error:
        raise MissingComponentError(
            f"Cannot write in {store_folder()}: {error.strerror}. Set XDG_DATA_HOME to a folder with 500 MB free"
        ) from None
