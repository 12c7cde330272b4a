"""The hooks of a pytest session with xpu-core active: gates for each test, and a report at the end."""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import shutil
import signal
import threading
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest
from rich.console import Console

from xpu_core._model.errors import XpuCoreError, printable
from xpu_core._plugins.hookspecs import hookimpl
from xpu_core._pytest.unfinished import idle_workers, join_threads
from xpu_core._report.gates import Gate, check_targets
from xpu_core._report.journal import new_folder, read_journal
from xpu_core._report.leftovers import wait_for_leftovers
from xpu_core._report.model import KernelReport, Report, finding_lines, merge_reports
from xpu_core._report.options import given_settings
from xpu_core._report.outputs import Outputs
from xpu_core._report.table import render_table
from xpu_core._report.unbuilt import kernels_in, python_files
from xpu_core._runtime import children
from xpu_core._runtime.activation import activate
from xpu_core._runtime.progress import SlowBuilds

_WORKER_KEY = "xpu_core_report"


def start(config: pytest.Config, options: argparse.Namespace, settings: Mapping[str, Any]) -> None:
    try:
        config.pluginmanager.register(_Session(config, options, settings), "xpu_core_session")
    except XpuCoreError as error:
        raise pytest.UsageError(f"xpu-core: {error}") from None


class _Saver:
    """An xpu-core plugin that saves the reports after each kernel, so that they survive a crash of pytest."""

    def __init__(self, outputs: Outputs) -> None:
        self._outputs, self._pid = outputs, os.getpid()
        self.journal: tuple[Path, Any] | None = None

    @hookimpl
    def xpu_kernel_ready(self) -> None:
        if self.journal and os.getpid() == self._pid:
            with contextlib.suppress(OSError, XpuCoreError):  # the final save reports errors
                self._outputs.save_so_far(*self.journal)


class _Session:
    """The pytest plugin. With xdist, the controller and each worker have one."""

    def __init__(self, config: pytest.Config, options: argparse.Namespace, settings: Mapping[str, Any]) -> None:
        self._outputs = Outputs(options.xpu_report or (), None, options.xpu_baseline)
        self._gate = Gate(
            options.xpu_max_spill,
            options.xpu_baseline,
            fail_on=options.xpu_fail_on or (),
            allow_empty=bool(options.xpu_allow_empty),
        )
        settings = {**settings, "profile": self._gate.needs_profiles or settings["profile"]}
        if self._gate.is_set:  # it must see every config of an autotuned kernel, also when the winner is in the cache
            settings |= {"retune": True}
        self._saver = _Saver(self._outputs)
        self._runtime = activate(None, plugins=[self._saver], **given_settings(settings))
        config.add_cleanup(self._runtime.close)
        if self._gate.is_set:
            check_targets(self._gate.covered, self._runtime._gpu_names())
        self._from_workers: list[Report] = []
        self._final = self._runtime.report()
        #: How many records and findings there were when the current test began.
        self._records_before = 0
        self._findings_before = self._runtime._findings.copy()
        self._failures_of_run: list[str] = []

    def _failures(self, kernels: Sequence[KernelReport]) -> list[str]:
        failures = self._gate.failures(kernels)
        return [printable(line) for line in (*self._gate.compiler_changes(kernels), *failures)] if failures else []

    def pytest_configure(self, config: pytest.Config) -> None:
        terminal = os.dup(2)  # pytest is not capturing yet, so this is the real stderr
        config.add_cleanup(lambda: os.close(terminal))
        self._runtime._progress = SlowBuilds(terminal, "\n")
        if hasattr(config, "workerinput"):
            return
        # Treat SIGTERM like Ctrl-C, so that pytest finishes the session and the report gets written.
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            config.add_cleanup(_default_sigterm)
            os.register_at_fork(after_in_child=_default_sigterm)
        try:
            folder = new_folder()
        except XpuCoreError as error:
            raise pytest.UsageError(f"xpu-core: {error}") from None
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
        config.add_cleanup(children.share(self._runtime, folder))
        self._saver.journal = folder, self._runtime.report
        self._saver.xpu_kernel_ready()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        self._records_before, self._findings_before = len(self._runtime._records), self._runtime._findings.copy()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        with activate():  # a new runtime records kernels again, so a bad one fails every test that uses it
            yield
        found = self._runtime._findings.copy() - self._findings_before if self._runtime.config.check else ()
        if failures := [*finding_lines(found), *self._failures(self._runtime._records[self._records_before :])]:
            pytest.fail("\n".join(dict.fromkeys(failures)), pytrace=False)

    def pytest_runtest_logfinish(self) -> None:
        self._saver.xpu_kernel_ready()  # saves what workers and children have built

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        """xdist's hook for a worker that has ended."""
        if text := getattr(node, "workeroutput", {}).get(_WORKER_KEY):
            self._from_workers.append(Report.model_validate_json(text))
        if error:
            blank = self._final.model_copy(update={"kernels": ()})
            self._from_workers.append(blank.incomplete(f"the worker {node.gateway.id} died"))

    @pytest.hookimpl(trylast=True)  # after the session's fixtures have stopped what they started
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        running = join_threads() if self._gate.is_set or self._runtime.config.check else []
        folder = self._saver.journal[0] if self._saver.journal else None
        leftovers = wait_for_leftovers(folder, harmless=idle_workers()) if folder else {}
        own = self._runtime.report()
        for name in running:
            own = own.incomplete(f"the thread {name} had not ended")
        if not folder:  # a worker of xdist
            for journal in children.inherited:
                journal.end()
            if running or not children.inherited:  # a remote worker has no journal
                session.config.workeroutput[_WORKER_KEY] = own.model_dump_json()  # type: ignore[attr-defined]
            return
        own = own.model_copy(update={"unbuilt": kernels_in(python_files(session.config.rootpath))})
        if session.exitstatus not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED) or session.shouldfail:
            own = own.incomplete("pytest did not run all the tests")
        parts = [*read_journal(folder, own=own, leftovers=leftovers), *self._from_workers]
        self._saver.journal, self._final = None, merge_reports(parts)
        self._failures_of_run = self._outputs.save(parts, has_passed=not self._gate.verdict(self._final))
        if session.exitstatus == pytest.ExitCode.OK:
            # These kernels ran at import, during teardown or in a child process.
            self._failures_of_run += [f"outside any test: {line}" for line in self._gate.failures(self._final.kernels)]
            self._failures_of_run += self._gate.faults(self._final)
            doubts = [] if session.config.option.collectonly else self._gate.doubts(self._final)
            self._failures_of_run += [doubt.replace("--allow", "--xpu-allow") for doubt in doubts]
            if self._failures_of_run:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        text = io.StringIO()
        Console(file=text, width=120).print(
            render_table(self._final, details=terminalreporter.verbosity > 1), crop=False
        )
        terminalreporter.section("xpu-core")
        terminalreporter.write(text.getvalue())
        for warning in self._gate.warnings(self._final):
            terminalreporter.write_line(printable(warning), yellow=True)
        for failure in self._failures_of_run:
            terminalreporter.write_line(printable(f"FAILED {failure}"), red=True)


def _default_sigterm() -> None:
    """Restore SIGTERM's default action, unless someone has since installed another handler."""
    if signal.getsignal(signal.SIGTERM) is signal.default_int_handler:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
