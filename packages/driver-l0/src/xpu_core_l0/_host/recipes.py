"""Compiles the launcher and the SYCL shim. hatch_build.py also runs this file, so it imports nothing of ours."""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

LAUNCHER = "_native.abi3.so"
_SOURCES = Path(__file__).parent
_COMPILERS = {"CC": ("cc", "gcc", "clang", "icx"), "CXX": ("c++", "g++", "clang++", "icpx")}
_FLAGS = ("-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-s")


class CompileError(Exception):
    """`cause` holds the reason and the remedy, as two sentences."""

    def __init__(self, reason: str, remedy: str) -> None:
        self.cause = f"{reason}. {remedy}"
        super().__init__(self.cause)


def shim_name(major: int) -> str:
    return f"_sycl{major}.so"


def source_digest() -> str:
    """A hash of the sources. It is compiled into each binary, so that a stale one can be detected."""
    sources = ("arguments.h", "launcher.c", "sycl_shim.cpp")
    return hashlib.sha256(b"".join((_SOURCES / name).read_bytes() for name in sources)).hexdigest()


def sycl_roots(major: int) -> list[Path]:
    """Where PyTorch's xpu build, oneAPI, tools/sycl_stack.py or the user may have put a SYCL runtime."""
    named = [*os.environ.get("XPU_L0_SYCL_ROOTS", "").split(os.pathsep), os.environ.get("CMPLR_ROOT")]
    return [*map(Path, filter(None, named)), Path(sys.prefix, "opt", f"sycl-{major}"), Path(sys.prefix)]


def launcher() -> bytes:
    compiler, headers = _compiler("CC", "C", "gcc"), Path(sysconfig.get_path("include"))
    if not (headers / "Python.h").exists():
        raise CompileError(f"{headers} has no Python.h", "Install Python's headers (python3-dev on Debian and Ubuntu)")
    return _compile(compiler, "-pthread", f"-I{headers}", _SOURCES / "launcher.c")


def shim(major: int, library: Path) -> bytes:
    """Compile the shim against `library`, with the headers beside it or else any of the same major version."""
    compiler = _compiler("CXX", "C++", "g++")
    root = next((root for root in (*library.parents[1:3], *sycl_roots(major)) if _major_of(root) == major), None)
    if root is None:
        raise CompileError(
            f"the headers of {library} are not installed",
            "Reinstall the version of intel-sycl-rt that PyTorch uses, or name their root in XPU_L0_SYCL_ROOTS",
        )
    headers = (f"-isystem{root / folder}" for folder in ("include", "include/sycl"))
    return _compile(compiler, "-std=c++17", "-w", *headers, _SOURCES / "sycl_shim.cpp", library)


def in_worker(request: Mapping[str, Any], data: bytes) -> tuple[None, bytes]:
    return None, shim(request["major"], Path(request["library"])) if request else launcher()


def _major_of(root: Path) -> int | None:
    try:
        found = re.search(rb"__LIBSYCL_MAJOR_VERSION +(\d+)", (root / "include/sycl/version.hpp").read_bytes())
    except OSError:
        return None
    return int(found[1]) if found else None


def _compiler(variable: str, language: str, package: str) -> list[str]:
    if named := shlex.split(os.environ.get(variable, "")):
        if not shutil.which(named[0]):
            raise CompileError(f"{variable} names {named[0]}, which is not a program", f"Correct or unset {variable}")
        return named
    if found := next(filter(shutil.which, _COMPILERS[variable]), None):
        return [found]
    raise CompileError(f"no {language} compiler is on the PATH", f"Install {package}")


def _compile(compiler: list[str], *arguments: str | Path) -> bytes:
    with tempfile.TemporaryDirectory(prefix="xpu-core-host-") as folder:
        output = Path(folder, "out.so")
        command = [*compiler, *_FLAGS, f'-DSOURCE_DIGEST="{source_digest()}"', *map(str, arguments), "-o", str(output)]
        done = subprocess.run(command, capture_output=True, errors="replace")
        if done.returncode or not output.exists():
            lines = done.stderr.strip().splitlines() or [f"exit code {done.returncode}"]
            first = next((line for line in lines if "error" in line), lines[-1])
            raise CompileError(f"{compiler[0]} failed ({first.strip()})", "Fix that error")
        return output.read_bytes()
