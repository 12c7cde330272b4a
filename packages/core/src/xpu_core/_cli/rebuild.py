"""`xpu-core rebuild`: give a reproducer's input to the compiler again."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence

from xpu_core._backends.native import NativeCompiler
from xpu_core._build.reproducers import read_reproducer
from xpu_core._model.errors import FormatError
from xpu_core._model.types import Program
from xpu_core._runtime.activation import activate


def main(options: argparse.Namespace) -> int:
    input_name, content, request = read_reproducer(options.file)
    try:
        if input_name.endswith(".spv"):
            flags, shape = request.get("flags", ""), request.get("shape", (1, 32))
            _build_native(content, request["name"], request["target"], request["mode"], flags, shape)
        else:
            with activate() as runtime:
                from xpu_core._triton.lowering import run_stages
                from xpu_core._triton.source import compiler_variables

                # The file is untrusted, so this machine's environment variables replace those that it recorded.
                run_stages(request | {"variables": compiler_variables()}, content, runtime._services.workers)
    except (LookupError, TypeError) as error:
        raise FormatError(f"The settings in {options.file} are damaged: {error!r}") from None
    print("It builds.")
    return 0


def _build_native(spirv: bytes, name: str, target: str, mode: str, flags: str, shape: Sequence[int]) -> None:
    # The file is untrusted, and other flags could make the compiler write files.
    if not re.fullmatch(r"(-cl-[\w-]+ ?)*", flags):
        raise FormatError(
            f"The reproducer asks for the compiler flags {flags!r}. Only plain -cl-... flags are passed on"
        )
    with activate(**({"device": "cpu", "target": None} if target == "cpu" else {"target": target})) as runtime:
        warps, lanes = shape[0], shape[1]
        program = Program(
            name=name,
            spirv=spirv,
            params=(),
            num_warps=warps,
            sub_group_size=lanes,
            local_memory_bytes=0,
            build_flags=flags,
        )
        found = next(candidate for candidate in runtime._targets() if candidate.name == target)
        NativeCompiler(runtime._services).compile(program, found, mode)
