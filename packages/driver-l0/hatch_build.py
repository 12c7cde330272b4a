"""Compiles the native launcher, and a shim for each major version of libsycl whose headers can be found.

Headers are looked for in the folders of XPU_L0_SYCL_ROOTS, then in the installing environment, where PyTorch's xpu
build or tools/sycl_stack.py puts them. A piece that cannot be built is left out, since native builds need none of them,
unless XPU_L0_REQUIRE_NATIVE=1.
"""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SYCL_MAJORS = (8, 9)
FLAGS = ("-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-s")


def find_sycl(major: int) -> Path | None:
    named = [*os.environ.get("XPU_L0_SYCL_ROOTS", "").split(os.pathsep), os.environ.get("CMPLR_ROOT")]
    for root in (*map(Path, filter(None, named)), Path(sys.prefix, "opt", f"sycl-{major}"), Path(sys.prefix)):
        if (root / "include/sycl/sycl.hpp").exists() and (root / f"lib/libsycl.so.{major}").exists():
            return root
    return None


def launcher_command(sources: Path) -> list[str]:
    compiler = shlex.split(os.environ.get("CC", "cc"))
    return [*compiler, *FLAGS, "-pthread", f"-I{sysconfig.get_path('include')}", str(sources / "launcher.c")]


def shim_command(sources: Path, major: int) -> list[str] | None:
    root = find_sycl(major)
    if not root:
        return None
    return [
        *shlex.split(os.environ.get("CXX", "c++")),
        *FLAGS,
        "-std=c++17",
        "-w",
        *(f"-isystem{root / folder}" for folder in ("include", "include/sycl")),
        str(sources / "sycl_shim.cpp"),
        str(root / f"lib/libsycl.so.{major}"),
    ]


def compile_to(output: Path, command: list[str] | None) -> str:
    """Returns why it failed, or nothing."""
    if not command:
        return "the SYCL headers of that version were not found"
    # Replaced in one step: a running process may have the old file mapped.
    partial = output.with_suffix(f".{os.getpid()}.so")
    try:
        done = subprocess.run([*command, "-o", str(partial)], capture_output=True, text=True)
    except OSError as error:
        return str(error)
    if done.returncode:
        return done.stderr[-2000:] or f"{command[0]} exited with {done.returncode}"
    partial.replace(output)
    return ""


class NativeParts(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        sources = Path(self.root, "native")
        editable = version == "editable"
        folder = Path(self.root, "src/xpu_core_l0" if editable else "build")
        folder.mkdir(exist_ok=True)
        commands = {folder / "_native.abi3.so": launcher_command(sources)} | {
            folder / f"_sycl{major}.so": shim_command(sources, major) for major in SYCL_MAJORS
        }
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            failures = list(pool.map(compile_to, commands, commands.values()))
        for output, failure in zip(commands, failures, strict=True):
            if failure and os.environ.get("XPU_L0_REQUIRE_NATIVE") == "1":
                raise RuntimeError(f"{output.name} cannot be built: {failure}")
            if failure:
                self.app.display_warning(f"Leaving out {output.name}: {failure}")
            elif not editable:
                build_data["force_include"][str(output)] = f"xpu_core_l0/{output.name}"
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"cp310-abi3-{platform}")
