"""Runs the self-tests in worker processes, so that a crash, a hang or a lost device fails only one test."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import queue
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from xpu_core._build.workers.process import WorkerProcess
from xpu_core._cli.findings import Finding
from xpu_core._cli.output import make_console
from xpu_core._config.sources import load_config
from xpu_core._model.errors import BuildError
from xpu_core._report.table import plain

_WORKER, _DOCTOR = "xpu_core._cli.self_tests.worker", "xpu_core._cli.doctor"
#: Builds dominate a first run and parallelise well, but each process holds PyTorch and a GPU context.
_MAX_PROCESSES = 4
_LOG_CHARACTERS = 8000


class _Processes:
    """A pool of workers. One whose test failed is killed, because a GPU context does not recover from errors."""

    def __init__(self, timeout_s: float, cores_each: int) -> None:
        self._timeout_s = timeout_s
        self._variables = {"PYTHONFAULTHANDLER": "1", "OMP_NUM_THREADS": str(cores_each)}
        self._idle: queue.SimpleQueue[WorkerProcess] = queue.SimpleQueue()
        self._all: list[WorkerProcess] = []
        self._is_closed = False

    def start(self, module: str) -> WorkerProcess:
        if self._is_closed:
            raise CancelledError
        self._all.append(process := WorkerProcess(module, self._variables, ()))
        return process

    def warm(self, count: int) -> None:
        for _ in range(count):
            self._idle.put(self.start(_WORKER))

    def ask(self, check: str, function: str, request: Mapping[str, Any]) -> Finding:
        process = None
        with contextlib.suppress(queue.Empty):
            process = self._idle.get_nowait()
        process = process if process and process.usable else self.start(_WORKER)
        finding = self.call(process, check, function, request)
        if finding.status == "broken":
            process.kill()
        else:
            self._idle.put(process)
        return finding

    def call(self, process: WorkerProcess, check: str, function: str, request: Mapping[str, Any]) -> Finding:
        try:
            facts, _, log = process.call(function, request, b"", self._timeout_s)
        except BuildError as error:
            log, detail = error.log, error.cause if process.alive else f"its process ended with {process.ending}"
            if "build_timeout_s" in error.cause:
                detail = f"it had not ended after {self._timeout_s:g} s, which is build_timeout_s"
            facts = {"status": "broken", "detail": detail}
        facts = _without_home(facts | {"log": log[-_LOG_CHARACTERS:]})
        return Finding(check, facts.pop("status"), facts.pop("detail"), facts)

    def close(self) -> None:
        self._is_closed = True
        for process in self._all:
            process.kill()


def examine_with_self_tests() -> list[Finding]:
    """The findings of plain `doctor`, then a description of the machine, then one finding per self-test."""
    config, cores = load_config({}), len(os.sched_getaffinity(0))
    count = min(config.workers, _MAX_PROCESSES, cores)
    with (
        make_console(stderr=True).status("Looking at the machine") as status,
        ThreadPoolExecutor(count) as threads,
        contextlib.closing(_Processes(config.build_timeout_s, cores // count)) as processes,
    ):
        processes.warm(count)
        machine = processes.ask("machine", "describe", {})
        device, names = machine.facts.get("setting", config.device), machine.facts.get("self_tests", [])

        def test(name: str, function: str = "compare") -> Finding:
            status.update(plain(f"{'Testing' if function == 'compare' else 'Timing'} {name}"))
            return processes.ask(name, function, {"device": device, "name": name})

        set_up = threads.submit(lambda: list(_examine(processes, device)))
        tests = list(threads.map(test, names))
        findings = [*set_up.result(), machine]
        for finding in tests:  # one at a time, so that each has the GPU to itself
            is_timed = finding.status == "ok" and finding.facts["is_timed"]
            findings.append(_joined(finding, test(finding.check, "time")) if is_timed else finding)
    return findings


def _examine(processes: _Processes, device: str) -> Iterator[Finding]:
    process = processes.start(_DOCTOR)
    answer = processes.call(process, "doctor", "examine_in_worker", {"device": device})
    process.kill()
    yield from (Finding(**each) for each in answer.facts["findings"]) if answer.status == "ok" else [answer]


def _joined(tested: Finding, timed: Finding) -> Finding:
    facts = {**tested.facts, **timed.facts, "log": tested.facts["log"] + timed.facts["log"]}
    detail = f"{tested.detail}; {'when timed, ' * (timed.status == 'broken')}{timed.detail}"
    return dataclasses.replace(tested, status=timed.status, detail=detail, facts=facts)


def _without_home(facts: Mapping[str, Any]) -> dict[str, Any]:
    """Replace the home folder with `~`, since this goes into bug reports and the path has the user's name."""
    home = re.escape(json.dumps(str(Path.home()))[1:-1])
    return dict(json.loads(re.sub(rf"{home}(?=/)", "~", json.dumps(facts))))
