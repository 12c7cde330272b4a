"""`xpu-core report`: stored reports and journals, merged into one."""

from __future__ import annotations

import argparse
from pathlib import Path

from xpu_core._cli.output import Output, make_console
from xpu_core._model.errors import FormatError
from xpu_core._report.gates import check_targets
from xpu_core._report.journal import read_journal
from xpu_core._report.model import Report


def main(options: argparse.Namespace) -> int:
    parts, output = [part for path in options.files for part in _read(path)], Output(options)
    if output.gate.is_set:
        targets = {kernel.target for part in parts for kernel in part.kernels if kernel.spill_bytes is not None}
        check_targets(output.gate.covered, sorted(targets) or [part.target for part in parts if part.target])
    return output.finish(parts, make_console(), all_ranks=True)


def _read(path: Path) -> list[Report]:
    if not (parts := read_journal(path) if path.is_dir() else [Report.load(path)]):
        raise FormatError(f"{path} is a folder with no journal in it. Name a JSON report")
    return parts
