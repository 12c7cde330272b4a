"""The report as one HTML page with no script and no outside resource."""

from __future__ import annotations

from importlib import resources
from typing import Any

import jinja2

from xpu_core._report.figures import figure


def render_page(report: Any, summary: str, compilers: list[str]) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["figure"] = figure
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    kernels = list(enumerate(report.kernels, 1))
    charted = [(number, k) for number, k in kernels if k.spill_bytes or k.default_spill_bytes]
    charted.sort(key=lambda pair: (-(pair[1].spill_bytes or 0), -(pair[1].default_spill_bytes or 0)))
    return template.render(
        report=report,
        summary=summary,
        compilers=compilers,
        targets=list(dict.fromkeys(kernel.target for kernel in report.kernels)),
        kernels=kernels,
        charted=charted,
        largest=max((max(k.spill_bytes or 0, k.default_spill_bytes or 0) for _, k in charted), default=1),
    )
