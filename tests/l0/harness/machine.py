"""The environment of a process that has a simulated GPU."""

from __future__ import annotations

import contextlib
import hashlib
import os
import subprocess
import sys
from pathlib import Path

from xpu_core_l0._build import simulation

TESTS = Path(__file__).parents[2]
#: Another environment can borrow the stack of the one that ran the tools.
OPT = Path(os.environ.get("L0_TEST_PREFIX", sys.prefix), "opt")
GPU_STACK = OPT / "intel-gpu/usr"


def require(path: Path) -> Path:
    if not path.exists():
        raise RuntimeError(f"{path} is missing. Run tools/gpu_stack.py and tools/sycl_stack.py on {OPT.parent}")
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


def environment(sycl: int = 8, family: str = "pvc", **extra: str) -> dict[str, str]:
    root = require(OPT / f"sycl-{sycl}")
    folders = (require(OPT / "level-zero/lib"), root / "lib", require(GPU_STACK / "lib/x86_64-linux-gnu"))
    flags = ("-std=c++17", f"-I{root}/include", f"-I{root}/include/sycl", f"{root}/lib/libsycl.so.{sycl}")
    return {
        **simulation.environment(family),
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, folders)),
        "PYTHONPATH": os.pathsep.join(filter(None, (str(TESTS), os.environ.get("PYTHONPATH")))),
        "L0_TEST_QUEUES": str(compiled(Path(__file__).with_name("queues.cpp"), "c++", *flags)),
        "ONEAPI_DEVICE_SELECTOR": "level_zero:*",
        # With immediate lists, this old driver cannot wait for a queue.
        "UR_L0_USE_IMMEDIATE_COMMANDLISTS": "0",
        **extra,
    }


#: Intel's checks of a client's calls, and the callbacks that `trace.py` uses.
LAYERS = {"ZE_ENABLE_TRACING_LAYER": "1", "ZE_ENABLE_VALIDATION_LAYER": "1", "ZE_ENABLE_PARAMETER_VALIDATION": "1"}


def stock_driver_environment() -> dict[str, str]:
    """Where Intel's own Triton driver, which compiles C++ at run time, finds its headers and libraries."""
    latest = OPT / "l0-tests/oneapi/compiler/latest"
    latest.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        latest.symlink_to(OPT / "sycl-8")
    libraries = f"{GPU_STACK}/lib/x86_64-linux-gnu:{OPT}/sycl-8/lib"
    return {"ONEAPI_ROOT": str(latest.parents[1]), "ZE_PATH": str(GPU_STACK), "LIBRARY_PATH": libraries}
