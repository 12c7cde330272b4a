"""Builds for the CPU. This runs in a worker, as the runtime's compiler is slow and can abort."""

from __future__ import annotations

import functools
from typing import Any

from xpu_core_cpu._opencl import OpenCl
from xpu_core_cpu._rewrite import rewrite

_opencl = functools.cache(OpenCl)


def build(arguments: dict[str, Any], spirv: bytes) -> tuple[None, bytes]:
    """The binary is one byte, 1 if the kernel takes the assert slots, and then the runtime's own."""
    spirv, has_asserts = rewrite(spirv)
    return None, bytes([has_asserts]) + _opencl().compile(spirv, arguments["name"])
