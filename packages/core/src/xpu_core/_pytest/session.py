"""A pytest run with xpu-core active."""

from __future__ import annotations

import argparse
import io
import os
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import pytest
from rich.console import Console

from xpu_core._model.errors import ConfigError, XpuCoreError
from xpu_core._report.gates import check_comparable, compiler_changes, failures_of
from xpu_core._report.model import KernelReport, Report, check_report_path, merge_reports
from xpu_core._report.options import given_settings
from xpu_core._report.table import render_table
from xpu_core._report.unbuilt import python_files, with_unbuilt
from xpu_core._runtime.activation import activate
from xpu_core._runtime.progress import SlowBuilds

_WORKER_KEY = "xpu_core_report"


def start(config: pytest.Config, options: argparse.Namespace, settings: Mapping[str, Any]) -> None:
    try:
        config.pluginmanager.register(_Session(config, options, settings), "xpu_core_session")
    except XpuCoreError as error:
        raise pytest.UsageError(f"xpu-core: {error}") from None


class _Session:
    def __init__(self, config: pytest.Config, options: argparse.Namespace, settings: Mapping[str, Any]) -> None:
        self._max_spill = options.xpu_max_spill
        self._paths = [check_report_path(path).absolute() for path in options.xpu_report or ()]
        self._baseline = Report.load(options.xpu_baseline) if options.xpu_baseline else None
        self._runtime = activate(None, **given_settings(settings))
        config.add_cleanup(self._runtime.close)
        targets = self._runtime._gpu_names()
        if not targets and (self._max_spill is not None or self._baseline):
            raise ConfigError("--xpu-max-spill and --xpu-baseline need a GPU or a target: --xpu-target=bmg")
        if self._baseline:
            check_comparable(self._baseline, targets)
        self._from_workers: list[Report] = []
        self._final = self._runtime.report()
        self._checked = 0
        self._unowned: list[str] = []

    def _failures(self, kernels: Sequence[KernelReport]) -> list[str]:
        report = Report(device="", target=None, kernels=tuple(kernels))
        failures = failures_of(report, self._baseline, self._max_spill)
        return [*self._compiler_changes(report), *failures] if failures else []

    def _compiler_changes(self, report: Report) -> list[str]:
        return compiler_changes(report, self._baseline) if self._baseline else []

    def pytest_configure(self, config: pytest.Config) -> None:
        terminal = os.dup(2)  # nothing is captured at this moment
        config.add_cleanup(lambda: os.close(terminal))
        self._runtime._progress = SlowBuilds(lambda line: os.write(terminal, f"\n{line}".encode()))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        self._checked = len(self._runtime._records)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        with activate():  # the test finds its kernels anew, so a shared kernel fails every test that uses it
            yield
        if failures := self._failures(self._runtime._records[self._checked :]):
            pytest.fail("\n".join(dict.fromkeys(failures)), pytrace=False)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if text := getattr(node, "workeroutput", {}).get(_WORKER_KEY):
            self._from_workers.append(Report.model_validate_json(text))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        report = merge_reports([self._runtime.report(), *self._from_workers])
        if hasattr(session.config, "workeroutput"):
            session.config.workeroutput[_WORKER_KEY] = report.model_dump_json()
            return
        report = self._final = with_unbuilt(report, python_files(session.config.rootpath))
        if session.exitstatus == pytest.ExitCode.OK:
            self._unowned = self._failures(report.kernels)  # launched at import, or while tearing down
            if self._unowned:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
        for path in self._paths:
            report.save(path)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        text = io.StringIO()
        Console(file=text, width=120).print(render_table(self._final, details=terminalreporter.verbosity > 1))
        terminalreporter.section("xpu-core")
        terminalreporter.write(text.getvalue())
        changes = self._compiler_changes(self._final)
        for change in changes:
            terminalreporter.write_line(change, yellow=True)
        for failure in self._unowned:
            if failure not in changes:
                terminalreporter.write_line(f"FAILED outside any test: {failure}", red=True)
