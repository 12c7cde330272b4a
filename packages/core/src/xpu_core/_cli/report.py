"""`xpu-core report`: stored reports, merged into one."""

from __future__ import annotations

import argparse

from xpu_core._cli.main import SPILLS
from xpu_core._cli.output import Output, make_console
from xpu_core._report.model import Report, merge_reports


def main(options: argparse.Namespace) -> int:
    report = merge_reports(Report.load(path) for path in options.files)
    targets = {kernel.target for kernel in report.kernels if kernel.spill_bytes is not None}
    output = Output(options, sorted(targets) or [*filter(None, [report.target])])
    return 0 if output.finish(report, make_console()) else SPILLS
