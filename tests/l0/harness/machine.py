"""The environment of a process that has a simulated GPU."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from xpu_core import describe_target
from xpu_core_l0._build import ocloc, simulation, stack
from xpu_core_l0._settings import Settings

TESTS = Path(__file__).parents[2]
#: Another environment can borrow the stack of the one that ran the tools.
OPT = Path(os.environ.get("L0_TEST_PREFIX", sys.prefix), "opt")
LEVEL_ZERO = OPT / "level-zero"


def require(path: Path) -> Path:
    if not path.exists():
        raise RuntimeError(f"{path} is missing. Run tools/sycl_stack.py on {OPT.parent}")
    return path


def compiled(source: Path, *command: str) -> Path:
    """Build a shared library, once for each version of its source."""
    digest = hashlib.sha256(source.read_bytes() + repr(command).encode()).hexdigest()[:12]
    output = OPT / "l0-tests" / f"{source.stem}-{digest}.so"
    if not output.exists():
        output.parent.mkdir(exist_ok=True)
        partial = output.with_suffix(f".{os.getpid()}")
        subprocess.run([command[0], "-shared", "-fPIC", "-w", source, *command[1:], "-o", partial], check=True)
        partial.replace(output)
    return output


def current_stack() -> stack.Stack:
    """Intel's current compiler and driver."""
    found = [found for found in stack.available(Settings()) if found in stack.installed()]
    if not found:
        raise RuntimeError(f"Intel's current compiler is missing. {stack.INSTALL}")
    return found[0]


@dataclass(frozen=True)
class Machine:
    """A simulated GPU on Intel's current driver."""

    name: str
    sycl: int = 9
    family: str = "bmg"
    variables: tuple[tuple[str, str], ...] = ()

    def python(self) -> list[str]:
        command = current_stack().python()
        if command:
            command[2] = f"{self._library_path()}:{command[2]}"
        return command or [sys.executable]

    def environment(self, **extra: str) -> dict[str, str]:
        root = require(OPT / f"sycl-{self.sycl}")
        flags = ("-std=c++17", f"-I{root}/include", f"-I{root}/include/sycl", f"{root}/lib/libsycl.so.{self.sycl}")
        driver = current_stack()
        return {
            **simulation.environment(describe_target(self.family)),
            "LD_LIBRARY_PATH": ":".join(filter(None, (self._library_path(), *driver.environment().values()))),
            "ZE_ENABLE_ALT_DRIVERS": str(driver.library(stack.DRIVER)),
            "NEO_CACHE_PERSISTENT": "0",
            "PYTHONPATH": os.pathsep.join(filter(None, (str(TESTS), os.environ.get("PYTHONPATH")))),
            "L0_TEST_QUEUES": str(compiled(Path(__file__).with_name("queues.cpp"), "c++", *flags)),
            "ONEAPI_DEVICE_SELECTOR": "level_zero:*",
            "OCL_ICD_VENDORS": os.devnull,  # another version's OpenCL driver would abort the process
            "SYCL_UR_USE_LEVEL_ZERO_V2": "0",  # the second adapter cannot make a context in simulation
            **self._for_intels_triton_driver(driver),
            **dict(self.variables),
            **extra,
        }

    def run(self, *arguments: object, **variables: str) -> subprocess.CompletedProcess[str]:
        environment = {**os.environ, **self.environment(**variables)}
        done = subprocess.run([*self.python(), *map(str, arguments)], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    def _library_path(self) -> str:
        return f"{require(LEVEL_ZERO / 'lib')}:{OPT}/sycl-{self.sycl}/lib"

    def _for_intels_triton_driver(self, driver: stack.Stack) -> dict[str, str]:
        """Where that driver, which compiles C++ at run time, finds its headers, its libraries and `ocloc`."""
        latest = OPT / f"l0-tests/oneapi-{self.sycl}/compiler/latest"
        latest.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            latest.symlink_to(OPT / f"sycl-{self.sycl}")
        script = OPT / "l0-tests" / f"bin-{driver.root.name}" / "ocloc"
        if not script.exists():
            script.parent.mkdir(exist_ok=True)
            draft = script.with_suffix(f".{os.getpid()}")
            draft.write_text(f'#!/bin/sh\nexec {shlex.join(ocloc.command(driver))} "$@"\n')
            draft.chmod(0o755)
            draft.replace(script)
        with contextlib.suppress(FileExistsError):
            script.with_name("libze_loader.so").symlink_to(LEVEL_ZERO / "lib/libze_loader.so.1")
        return {
            "ONEAPI_ROOT": str(latest.parents[1]),
            "ZE_PATH": str(driver.root / "usr"),
            "LIBRARY_PATH": f"{script.parent}:{self._library_path()}",
            "PATH": f"{script.parent}:{os.environ['PATH']}",
        }


BMG, PVC = Machine("bmg"), Machine("pvc", sycl=8, family="pvc")

#: Intel's checks of a client's calls, and the callbacks that `trace.py` uses.
LAYERS = {"ZE_ENABLE_TRACING_LAYER": "1", "ZE_ENABLE_VALIDATION_LAYER": "1", "ZE_ENABLE_PARAMETER_VALIDATION": "1"}
