"""The report as one HTML page with no outside resource. Only a page with profiles has a script."""

from __future__ import annotations

import base64
import hashlib
import json
import os
from importlib import resources
from typing import Any

import jinja2

from xpu_core._report.figures import figure
from xpu_core._report.profile import Profile
from xpu_core._report.source_view import CAVEAT, COLUMNS, cells, ranked, short

_TOP_FINDINGS, _OPEN_VIEWS = 50, 3


def render_page(report: Any, summary: str, remarks: list[str], faults: list[str]) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"figure": figure, "short": short, "source_view": _source_view}
    template, script = (
        resources.files(__package__).joinpath(f"page.{end}").read_text("utf-8") for end in ("html", "js")
    )
    kernels = list(enumerate(report.kernels, 1))
    charted = [(number, k) for number, k in kernels if max(k.spill_bytes or 0, k.default_spill_bytes or 0) > 0]
    charted.sort(key=lambda pair: (-(pair[1].spill_bytes or 0), -(pair[1].default_spill_bytes or 0)))
    findings = [(int(number), finding) for number, finding in ranked((str(n), k.profile) for n, k in kernels)]
    profiled = [*(number for number, _ in findings), *(number for number, kernel in kernels if kernel.profile)]
    return environment.from_string(template).render(
        report=report,
        summary=summary,
        remarks=remarks,
        faults=faults,
        targets=list(dict.fromkeys(kernel.target for kernel in report.kernels)),
        kernels=kernels,
        charted=charted,
        largest=max((max(k.spill_bytes or 0, k.default_spill_bytes or 0) for _, k in charted), default=1),
        caveat=CAVEAT,
        findings=findings[:_TOP_FINDINGS],
        finding_count=len(findings),
        opened=list(dict.fromkeys(profiled))[:_OPEN_VIEWS],
        script=script if profiled else "",
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _source_view(profile: Profile) -> str:
    """The JSON from which page.js builds a source view on demand. Laying out all views at once would be slow."""
    shown = [at for at, total in enumerate(cells(profile)) if total]
    most = max((line.counts.get("instructions", 0) for line in profile.lines), default=0) or 1
    found = {(finding.location, finding.caller) for finding in profile.findings}
    lines = []
    for line in profile.lines:
        texts, file = cells(line), os.path.basename(line.location.rpartition(":")[0])
        lines.append(
            {
                "number": line.location.rpartition(":")[2],
                "source": f"    \N{DOWNWARDS ARROW WITH TIP RIGHTWARDS} {line.source.strip()}  ({file})"
                if line.caller
                else line.source,
                "title": short(line.location) + f", called from {short(line.caller)}" * bool(line.caller),
                "cells": [texts[at] for at in shown],
                "heat": round(line.counts.get("instructions", 0) / most, 3),
                "loop": line.in_loop,
                "findings": (line.location, line.caller) in found,
            }
        )
    view = {"columns": [list(COLUMNS)[at] for at in shown], "lines": lines, "listing": profile.listing}
    return json.dumps(view, separators=(",", ":"))
