"""Unpack this distribution's own GPU compiler and Level Zero driver from Intel into PREFIX/opt/intel-gpu, without root.

    python tools/gpu_stack.py PREFIX

The tests use it as the old driver. For the current one, run `xpu-core compiler install`.

PREFIX is normally a virtual environment, where xpu-core's driver finds it. The packages come from the machine's own apt
sources, and nothing outside PREFIX changes. A second run does nothing.
"""

from __future__ import annotations

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PACKAGES = ("intel-opencl-icd", "libze1", "libze-dev")
#: Debian 13 and Ubuntu 24.04 moved the Level Zero driver and ocloc out of intel-opencl-icd.
PACKAGES_IF_OFFERED = ("libze-intel-gpu1", "intel-ocloc")
UPDATE_HOOKS = ("Pre-Invoke", "Post-Invoke", "Post-Invoke-Success")
NEEDED_FILES = ("libze_loader.so.1", "libze_intel_gpu.so.1", "libigc.so.?", "ocloc*")


class StackError(Exception):
    """The packages cannot be had on this machine."""


def run(*command: str, cwd: Path | None = None, check: bool = True) -> str:
    done = subprocess.run(command, cwd=cwd, env={**os.environ, "LC_ALL": "C"}, capture_output=True, text=True)
    if check and done.returncode:
        raise StackError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout


def download(work: Path) -> list[Path]:
    """Fetch the packages, and those of their dependencies that are Intel's or that the machine lacks."""
    for folder in ("lists/partial", "cache/archives/partial", "debs"):
        (work / folder).mkdir(parents=True)
    options = [
        f"-oDir::State::Lists={work / 'lists'}",
        f"-oDir::Cache={work / 'cache'}",
        "-oDebug::NoLocking=1",
        "-oAcquire::Languages=none",
        "-oAcquire::Retries=2",
    ]
    # The machine's update hooks would clean or refresh files of the system.
    settings = work / "apt.conf"
    settings.write_text("".join(f"#clear APT::Update::{hook};\n" for hook in UPDATE_HOOKS))
    options.append(f"-c={settings}")
    # One unreachable source fails the update but leaves the others usable.
    run("apt-get", *options, "update", check=False)
    offered = run("apt-cache", *options, "show", *PACKAGES_IF_OFFERED, check=False)
    wanted = {*PACKAGES, *re.findall(r"^Package: (\S+)", offered, re.MULTILINE)}
    plan = run("apt-get", *options, "--simulate", "--no-install-recommends", "install", *wanted)
    # An upgrade is listed as "Inst name [old version] (...)": the machine's own copy serves for those.
    missing = re.findall(r"^Inst (\S+) \(", plan, re.MULTILINE)
    # Intel's own libraries belong to the tree, whether or not the machine has them too.
    closure = run("apt-cache", *options, "depends", "--recurse", "--important", *wanted)
    missing += re.findall(r"^(libig[cd]\S+)$", closure, re.MULTILINE)
    run("apt-get", *options, "download", *wanted.union(missing), cwd=work / "debs")
    return sorted((work / "debs").glob("*.deb"))


def install(destination: Path) -> None:
    if not (shutil.which("apt-get") and shutil.which("dpkg-deb")):
        raise StackError("this machine has no apt")
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent) as name:
        work = Path(name)
        tree = work / "tree"
        packages = download(work)
        for package in packages:
            run("dpkg-deb", "--extract", str(package), str(tree))
        for pattern in NEEDED_FILES:
            if not any(tree.rglob(pattern)):
                raise StackError(f"this distribution's packages have no {pattern}")
        (tree / "packages.txt").write_text("".join(f"{package.stem}\n" for package in packages))
        shutil.rmtree(destination, ignore_errors=True)
        tree.rename(destination)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prefix", type=Path, metavar="PREFIX")
    destination = parser.parse_args().prefix.resolve() / "opt" / "intel-gpu"
    if not all(any(destination.rglob(pattern)) for pattern in NEEDED_FILES):
        try:
            install(destination)
        except (StackError, OSError) as error:
            sys.exit(f"Could not fetch this distribution's GPU compiler: {error}")
    print(f"Intel's GPU compiler and Level Zero driver are in {destination}")


if __name__ == "__main__":
    main()
