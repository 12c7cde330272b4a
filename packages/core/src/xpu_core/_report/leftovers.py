"""Waits for the processes of a run that outlive its main program, since they may still launch kernels.

The journal cannot show them all: a process that is still starting has not opened its file yet.
"""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import psutil

from _xpu_core_startup import VARIABLE

#: Waiting ends when none has used the CPU for `IDLE_S`, or after `LIMIT_S` in all.
IDLE_S, LIMIT_S = 5.0, 60.0
_POLL_S = 0.05
#: Less CPU use than this counts as idle.
_BUSY_CORE_SHARE = 0.02
_MAY_RUN_PYTHON = re.compile(r"python|\.py\b|(^|[ /])(ba|da|z|k)?sh( |$)")
#: The resource tracker and fork server of `multiprocessing` and joblib, which exit only after their parent.
_HELPER_PROCESSES = re.compile(r"(multiprocessing|loky\.backend)\.(resource_tracker|forkserver) import")


def wait_for_leftovers(
    journal: Path, *, harmless: Collection[int] = (), is_hurried: Callable[[], bool] = lambda: False
) -> dict[int, str]:
    """Wait, then return the command line of each process that could still run a kernel, by process id."""
    began = worked = time.monotonic()
    used_s, was_alone = 0.0, False
    # A scan can miss a process that is just starting, so stop only after two empty ones.
    while (found := dict(_processes_of_run(journal, harmless))) or not was_alone:
        now, was_alone = time.monotonic(), not found
        if abs((total_s := _cpu_seconds(found)) - used_s) > _BUSY_CORE_SHARE * IDLE_S:
            used_s, worked = total_s, now
        if now > min(worked + IDLE_S, began + LIMIT_S) or is_hurried():
            break
        time.sleep(_POLL_S)
    return {process.pid: command for process, command in found.items() if _may_run_python(process, command)}


def _processes_of_run(journal: Path, harmless: Collection[int]) -> Iterator[tuple[psutil.Process, str]]:
    """Orphans count too, so they are found by the journal: a child has it in its environment, a fork has it open."""
    own = psutil.Process()
    for pid in set(psutil.pids()) - {own.pid, *harmless}:
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if process.create_time() >= own.create_time() and (
                journal.name in process.environ().get(VARIABLE, "")
                or any(journal.name in file.path for file in process.open_files())
            ):
                words, parent = process.cmdline(), process.parent()
                # A fork server's workers share its command line, and do count.
                if not _HELPER_PROCESSES.search(" ".join(words)) or (parent and parent.cmdline() == words):
                    yield process, " ".join(words)


def _cpu_seconds(processes: Collection[psutil.Process]) -> float:
    """The CPU time of the processes and their descendants, which include the build workers."""
    seconds: dict[int, float] = {}
    for process in processes:
        with contextlib.suppress(psutil.Error):
            seconds |= {each.pid: sum(each.cpu_times()[:2]) for each in (process, *process.children(recursive=True))}
    return sum(seconds.values())


def _may_run_python(process: psutil.Process, command: str) -> bool:
    with contextlib.suppress(psutil.Error):
        command = f"{process.exe()} {command}"
    return bool(_MAY_RUN_PYTHON.search(command))
