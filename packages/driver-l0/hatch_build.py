"""Compiles the native launcher, and a shim for each major version of libsycl that can be found.

A part that cannot be built here is built at its first use, unless XPU_L0_REQUIRE_NATIVE=1 makes that an error.
"""

from __future__ import annotations

import os
import runpy
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SYCL_MAJORS = (8, 9)
recipes = SimpleNamespace(**runpy.run_path(str(Path(__file__).parent / "src/xpu_core_l0/_host/recipes.py")))


def shim(major: int) -> bytes:
    for root in recipes.sycl_roots(major):
        if (library := root / f"lib/libsycl.so.{major}").exists():
            return recipes.shim(major, library)
    raise recipes.CompileError(f"libsycl.so.{major} was not found", "Name its root in XPU_L0_SYCL_ROOTS")


class NativeParts(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        editable = version == "editable"
        folder = Path(self.root, "src/xpu_core_l0" if editable else "build")
        folder.mkdir(exist_ok=True)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            parts = {recipes.LAUNCHER: pool.submit(recipes.launcher)}
            parts |= {recipes.shim_name(major): pool.submit(shim, major) for major in SYCL_MAJORS}
        for name, part in parts.items():
            try:
                binary = part.result()
            except (recipes.CompileError, OSError) as error:
                if os.environ.get("XPU_L0_REQUIRE_NATIVE") == "1":
                    raise RuntimeError(f"{name} cannot be built: {error}") from None
                self.app.display_info(f"{name} will be built at its first use: {error}")
                continue
            # Replaced in one step: a running process may have the old file mapped.
            draft = folder / f"{os.getpid()}{name}"
            draft.write_bytes(binary)
            draft.replace(folder / name)
            if not editable:
                build_data["force_include"][str(folder / name)] = f"xpu_core_l0/{name}"
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"cp310-abi3-{platform}")
