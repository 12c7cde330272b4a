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
    """`absent` is for what one can do without."""

    check: str
    status: Literal["ok", "absent", "broken"]
    detail: str
    #: Further keys of its JSON.
    facts: Mapping[str, Any] = field(default_factory=dict)


def show(findings: Sequence[Finding], *, as_json: bool) -> int:
    """Returns the exit code."""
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
