"""The report for a terminal."""

from __future__ import annotations

from collections import Counter
from typing import Any

from rich import box
from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from xpu_core._formats.locations import source_file
from xpu_core._model.errors import printable
from xpu_core._report.autotune import AutotuneReport
from xpu_core._report.figures import figure
from xpu_core._report.model import KernelReport, Report, TrialReport, compilers, finding_lines, memory_lines, summary
from xpu_core._report.source_view import CAVEAT, annotated_source, describe, ranked, short

_TOP_FINDINGS, _TOP_CONFIGS = 10, 8
_STYLE: dict[str, Any] = {"box": box.SIMPLE_HEAD, "pad_edge": False, "collapse_padding": True, "show_edge": False}


def plain(text: object, style: str = "") -> Text:
    """Text that rich does not parse as markup, with control characters escaped."""
    return Text(printable(str(text)), style)


def render_table(report: Report, *, details: bool = False) -> Group:
    """A row for each kernel, then an explanation of those that were changed or spill, or with `details` of all.

    Print it with `crop=False`, so that long source lines are not cut.
    """
    numbers = ("GRF", "Warps", "Spill\nbefore", "Spill\nafter", "Local\nbytes", "Occu-\npancy", "Builds")
    table = Table(
        Column("#", justify="right", no_wrap=True),
        Column("Kernel", overflow="fold", min_width=12),
        Column("Target", no_wrap=True),
        *(Column(title, justify="right", no_wrap=True) for title in numbers),
        **_STYLE,
    )
    explanations = []
    name_counts = Counter(name for name, _ in {(k.name, k.location) for k in report.kernels if source_file(k)})
    for number, kernel in enumerate(report.kernels, 1):
        table.add_row(
            str(number),
            plain(kernel.name + f"\n{short(kernel.location)}" * (name_counts[kernel.name] > 1)),
            plain(kernel.target),
            figure(kernel.grf),
            f"{kernel.num_warps}x{kernel.sub_group_size}",
            figure(kernel.default_spill_bytes, "{}"),
            Text(figure(kernel.spill_bytes, "{}"), "bold red" if kernel.spill_bytes else ""),
            str(kernel.local_memory_bytes),
            figure(kernel.occupancy, "{:.0%}"),
            str(kernel.builds),
        )
        if details or kernel.spill_bytes or kernel.notes or len(kernel.trials) > 1:
            explanations.append(_explanation(number, kernel, details))
        if details and kernel.profile:
            source = "\n".join(f"   {line}" for line in annotated_source(kernel.profile))
            explanations.append(Text(printable(source), no_wrap=True, overflow="ignore"))
    unbuilt = [f"  {kernel.name}  {short(kernel.location)}" for kernel in report.unbuilt]
    unbuilt = [f"Kernels of the project that were not built ({len(unbuilt)}):", *unbuilt] if unbuilt else []
    faults = finding_lines(report.check_findings)
    remarks = (*compilers(report), *report.notes, *faults, *memory_lines(report))
    closing = [plain(line) for line in (*unbuilt, *remarks, summary(report))]
    if not report.kernels:
        return Group(*closing)
    tuned = [part for each in report.autotuned for part in _configs(each, details)]
    return Group(table, *explanations, *tuned, *_findings(report, details), Text(), *closing)


def _configs(tuned: AutotuneReport, details: bool) -> list[Text | Table]:
    """An autotuned kernel's winner, and its configs by rank. Without `details`, only the leaders and the winner."""
    heading = plain(f"\nConfigs of {tuned.name} on {tuned.target}", "bold") + plain(f"  {tuned.key}", "not bold dim")
    shown = [each for each in tuned.configs if details or each.rank <= _TOP_CONFIGS or each.config == tuned.winner]
    table = Table(
        Column("Rank", justify="right", no_wrap=True),
        Column("Config", overflow="fold"),
        *(Column(title, justify="right", no_wrap=True) for title in ("GRF", "Spill", "ms")),
        Column("Reasons", overflow="fold"),
        **_STYLE,
    )
    for each in shown:
        figures = figure(each.grf), figure(each.spill_bytes, "{}"), figure(each.time_ms, "{:.4g}")
        style = "bold" if each.config == tuned.winner else None
        table.add_row(str(each.rank), plain(each.config), *figures, plain(each.remarks), style=style)
    hidden = len(tuned.configs) - len(shown)
    closing = tuned.verdict + f". The page, and the verbose table, have {hidden} more configs" * bool(hidden)
    return [heading, *[table] * bool(shown), plain(f"{closing}.")]


def _findings(report: Report, details: bool) -> list[Text]:
    if not any(kernel.profile for kernel in report.kernels):
        return []
    findings = ranked((f"{kernel.name} on {kernel.target}", kernel.profile) for kernel in report.kernels)
    shown = findings if details else findings[:_TOP_FINDINGS]
    heading = f"Findings, likely costliest first ({len(shown)} of {len(findings)}):" if findings else "No findings."
    lines = [plain(f"{number:>3}. {name}: {describe(finding)}") for number, (name, finding) in enumerate(shown, 1)]
    return [plain(f"\n{heading}", "bold"), *lines, plain(CAVEAT, "dim")]


def _explanation(number: int, kernel: KernelReport, details: bool) -> Text:
    lines = [f"{kernel.decided_by}: {kernel.reason}", *kernel.notes]
    if details:
        lines = [kernel.signature, *map(_trial, kernel.trials), *lines]
    if kernel.advice and (details or kernel.spill_bytes):
        lines.append(f"Next: {kernel.advice}")
    heading = plain(f"\n{number}. {kernel.name}", "bold") + plain(f"  {short(kernel.location)}", "not bold dim")
    return Text().append(heading).append(plain("".join(f"\n   {line}" for line in lines)))


def _trial(trial: TrialReport) -> str:
    what = f"tried {trial.grf or trial.mode} registers, {trial.num_warps}x{trial.sub_group_size}"
    if trial.error:
        return f"{what}: {trial.error}"
    time = f", runs in {trial.time_ms:.4g} ms" if trial.time_ms else ""
    return f"{what}: spill {figure(trial.spill_bytes, '{}')}, built in {figure(trial.build_seconds, '{:.2f}')} s{time}"
