"""What `doctor` has found, as a table or as JSON."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rich.table import Column, Table

from xpu_core._cli.main import FAILED
from xpu_core._cli.output import make_console
from xpu_core._report.table import plain

_STYLES = {"ok": "green", "absent": "yellow", "broken": "bold red"}


@dataclass(frozen=True)
class Finding:
    """One line of `doctor`. The status `absent` means that something optional is missing."""

    check: str
    status: Literal["ok", "absent", "broken"]
    detail: str
    #: Extra keys for the JSON output.
    facts: Mapping[str, Any] = field(default_factory=dict)


def show(findings: Sequence[Finding], *, as_json: bool) -> int:
    """Print the findings, and return the exit code."""
    healthy = all(finding.status != "broken" for finding in findings)
    if as_json:
        checks = [{"check": f.check, "status": f.status, "detail": f.detail, **f.facts} for f in findings]
        print(json.dumps({"format": 1, "ok": healthy, "checks": checks}, indent=2))
    else:
        table = Table(Column(no_wrap=True), Column(no_wrap=True), Column(overflow="fold"), box=None, show_header=False)
        for finding in findings:
            table.add_row(plain(finding.status, _STYLES[finding.status]), plain(finding.check), plain(finding.detail))
        make_console().print(table)
    return 0 if healthy else FAILED
