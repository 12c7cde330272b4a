"""Unpack what building and testing the Level Zero driver needs into PREFIX/opt, without root.

    python tools/sycl_stack.py PREFIX

sycl-8, sycl-9   headers and libraries of each major version of Intel's SYCL runtime, from its wheels
level-zero       a Level Zero loader that is new enough for them, with its leak checker, from conda-forge

Users of the driver need none of this. A second run does nothing.
"""

from __future__ import annotations

import argparse
import fnmatch
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

#: The oldest release of each major version: what is built against it runs on the later ones.
SYCL_WHEELS = {
    "sycl-8": ("2025.0.5", "umf==0.9.1", "tcmlib==1.2.0"),
    "sycl-9": ("2026.0.0", "umf==1.1.0", "tcmlib==1.5.0"),
}
WANTED = (
    "include/*",
    *(f"lib/lib{name}.so" for name in ("sycl", "imf", "svml", "irng")),
    *(f"lib/lib{name}.so.?" for name in ("sycl", "ur_loader", "ur_adapter_level_zero*", "umf", "intlc")),
    "lib/libhwloc.so.15",
)
#: Run with py-rattler, a conda client that pip can install.
INSTALL_LOADER = """
import asyncio, sys, rattler

async def install(prefix, cache):
    gateway, machine = rattler.Gateway(cache_dir=cache), rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], ["level-zero ==1.33.1"], gateway=gateway, virtual_packages=machine)
    await rattler.install(records, prefix, cache_dir=cache, show_progress=False)

asyncio.run(install(*sys.argv[1:]))
"""


def python(*arguments: str | Path, path: Path | None = None) -> None:
    environment = {**os.environ, "PYTHONPATH": str(path)} if path else None
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"Could not fetch the SYCL runtimes and the Level Zero loader:\n{done.stderr.strip()}")


def fetch_sycl(release: tuple[str, ...], work: Path, tree: Path) -> None:
    version, *others = release
    names = ("intel-sycl-rt", "intel-cmplr-lib-ur", "intel-cmplr-lib-rt")
    python("-m", "pip", "download", "--no-deps", "--dest", work, *(f"{name}=={version}" for name in names), *others)
    for wheel in work.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            for member in archive.infolist():
                member.filename = member.filename.partition(".data/data/")[2]
                if any(fnmatch.fnmatch(member.filename, pattern) for pattern in WANTED):
                    archive.extract(member, tree)


def fetch_loader(work: Path, tree: Path) -> None:
    python("-m", "pip", "install", "--target", work / "client", "py-rattler==0.30.0")
    python("-c", INSTALL_LOADER, tree, work / "cache", path=work / "client")


def ensure(destination: Path, fetch: Callable[[Path, Path], None]) -> None:
    if not destination.exists():
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=destination.parent) as work:
            fetch(Path(work), Path(work, "tree"))
            Path(work, "tree").rename(destination)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prefix", type=Path, metavar="PREFIX")
    folder = parser.parse_args().prefix.resolve() / "opt"
    for name, release in SYCL_WHEELS.items():
        ensure(folder / name, partial(fetch_sycl, release))
    ensure(folder / "level-zero", fetch_loader)
    print(f"The SYCL runtimes and the Level Zero loader are in {folder}")


if __name__ == "__main__":
    main()
