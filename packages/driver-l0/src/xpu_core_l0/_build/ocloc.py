"""Queries to ocloc, Intel's offline compiler. Each takes milliseconds, since it does not load the compiler itself."""

from __future__ import annotations

import functools
import os
import re
import subprocess
import tempfile

from xpu_core import MissingComponentError, describe_target
from xpu_core_l0._build.stack import Stack, fingerprint

_TIMEOUT_S = 30


def device_name(target: str) -> str:
    return describe_target(target).ocloc_name or target


def command(stack: Stack) -> list[str]:
    return [*stack.linker(), str(stack.ocloc())]


def refusal(stack: Stack, target: str) -> str:
    """Why this stack's ocloc cannot build for the target. Empty if it can."""
    if not stack.ocloc():
        return "Intel's offline compiler, ocloc, is not installed"
    code, output = _ask(stack, "ids", device_name(target))
    if code is None or code < 0 or "error while loading" in output:
        return f"ocloc does not run ({output.strip() or f'signal {code}'})"
    if "Zebin" not in _ask(stack, "disasm", "--help")[1]:  # releases up to 2022 use an older binary format
        return "Intel's compiler is too old"
    if code:
        return f"ocloc does not know {target}"
    return f"{target} is a group of GPUs, not one" if target.startswith(("xe", "gen")) else ""


def ip_version(stack: Stack, target: str) -> str:
    """The IP version of a target that this ocloc knows."""
    return _ask(stack, "ids", device_name(target))[1].split()[-1]


def extensions(stack: Stack, target: str) -> frozenset[str] | None:
    """The GPU's OpenCL extensions, or None if ocloc is absent or lacks this query."""
    code, output = _ask(stack, "query", "CL_DEVICE_EXTENSIONS", "-device", device_name(target))
    return frozenset(output.split()) if code == 0 and "cl_khr_" in output else None


def driver_version(stack: Stack) -> str:
    """A Level Zero driver version for this release. Only the build number is real, and Triton compares only that."""
    code, output = _ask(stack, "query", "OCL_DRIVER_VERSION")
    found = re.search(r"\d+\.\d+\.0*(\d+)", output)
    return f"1.6.{found[1]}" if code == 0 and found else ""


def _ask(stack: Stack, *arguments: str) -> tuple[int | None, str]:
    program = stack.ocloc()
    return _answer(stack, fingerprint(program), arguments) if program else (None, "")


@functools.cache
def _answer(stack: Stack, version: str, arguments: tuple[str, ...]) -> tuple[int | None, str]:
    """`version` is only a cache key, so that a replaced ocloc is asked again."""
    with scratch_folder() as folder:  # a query also writes a file
        return run(stack, arguments, folder, _TIMEOUT_S)


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory(prefix="xpu-core-ocloc-")
    except OSError as error:
        raise MissingComponentError(f"The temporary folder is unusable: {error}. Set TMPDIR to another") from None


def run(stack: Stack, arguments: tuple[str, ...], folder: str, timeout_s: float) -> tuple[int | None, str]:
    """Run ocloc in `folder`. Returns its exit code and output, or None and the reason why it did not finish."""
    environment = {key: value for key, value in {**os.environ, **stack.environment()}.items() if value is not None}
    try:
        done = subprocess.run(
            [*command(stack), *arguments],
            cwd=folder,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=timeout_s,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return None, str(error)
    return done.returncode, done.stdout
