"""`xpu-core inspect`: what is in a SPIR-V or zebin file."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path

from xpu_core._backends.profiles import Profiler
from xpu_core._cli.main import WRONG_USAGE
from xpu_core._cli.output import make_console
from xpu_core._formats import spirv, zebin
from xpu_core._formats.files import read_bytes
from xpu_core._model.chips import describe_target
from xpu_core._model.errors import BuildError, FormatError, MissingComponentError
from xpu_core._report.source_view import CAVEAT, annotated_source, describe
from xpu_core._report.table import plain
from xpu_core._runtime.plugins import start_services


def main(options: argparse.Namespace) -> int:
    code = 0
    for path in options.files:
        try:
            make_console().print(plain("\n".join(_describe(path, options))), soft_wrap=True)
        except FormatError as error:
            make_console(stderr=True).print(plain(f"xpu-core: {error}"), soft_wrap=True)
            code = WRONG_USAGE
    return code


def _describe(path: Path, options: argparse.Namespace) -> list[str]:
    data = read_bytes(path, max(spirv.MAX_BYTES, zebin.MAX_BYTES))
    try:
        if data.startswith(spirv.MAGIC):
            return [f"{path}: SPIR-V", *_spirv_lines(spirv.read_spirv(data))]
        if data.startswith(zebin.MAGIC):
            return [f"{path}: zebin", *map(_zebin_line, zebin.read_zebin(data)), *_profiles(data, options)]
    except FormatError as error:
        raise FormatError(f"{path}: {error}") from None
    raise FormatError(f"{path} is neither SPIR-V nor a zebin. For the latter, use `ocloc --format zebin`")


def _spirv_lines(module: spirv.SpirvModule) -> Iterator[str]:
    yield f"  version {module.version}, {len(module.instructions)} instructions" + ", uses float64" * module.uses_fp64
    yield f"  extensions: {', '.join(module.extensions) or 'none'}"
    yield f"  imports: {', '.join(module.imports) or 'none'}"
    for entry in module.entry_points:
        params = (f"{p.kind}{8 * p.size_bytes}" if p.kind in ("int", "float") else p.kind for p in entry.params)
        yield f"  kernel {entry.name}({', '.join(params)}), sub-group size {entry.sub_group_size or 'free'}"


def _profiles(data: bytes, options: argparse.Namespace) -> list[str]:
    services, chip = start_services({}), zebin.ip_version(data)
    profiler = Profiler(services)
    try:
        profiles = profiler.of_zebin(data, describe_target(chip).features if chip else frozenset())
    except (BuildError, FormatError, MissingComponentError) as error:
        if options.profile:
            raise
        return [f"  It has no profile: {error}"]
    lines = []
    for name, profile in profiles.items():
        shown = profile if options.verbose else profile.model_copy(update={"lines": ()})
        findings = list(map(describe, profile.findings)) or ["No findings."]
        lines += [f"  profile of {name}:", *(f"    {line}" for line in (*annotated_source(shown), *findings))]
    return [*lines, f"  {CAVEAT}"]


def _zebin_line(kernel: zebin.ZebinKernel) -> str:
    return (
        f"  kernel {kernel.name}: {kernel.registers} registers, spills {kernel.spill_bytes} bytes, "
        f"sub-group size {kernel.sub_group_size}, {kernel.local_memory_bytes} bytes of static local memory"
    )
