"""The processes of a run that outlive its program. One that is still starting has no journal yet to be missed in."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import psutil

from _xpu_core_startup import VARIABLE

#: They are waited for until none has worked for so long, and no longer than the limit.
IDLE_S, LIMIT_S = 5.0, 60.0
_POLL_S = 0.05
#: Less than this part of a core is a heartbeat, and no work.
_BUSY = 0.02
_MAY_RUN_PYTHON = re.compile(r"python|\.py\b|(^|[ /])(ba|da|z|k)?sh( |$)")
#: Those of `multiprocessing`, and of its copy in joblib, which end only when their parent has.
_SERVERS = re.compile(r"(multiprocessing|loky\.backend)\.(resource_tracker|forkserver) import")


def wait_for_leftovers(
    journal: Path, *, harmless: Collection[int] = (), is_hurried: Callable[[], bool] = lambda: False
) -> dict[int, str]:
    """Returns the command line of each process that may yet run a kernel, by its id."""
    began = worked = time.monotonic()
    used_s, was_alone = 0.0, False
    while (found := dict(_members(journal, harmless))) or not was_alone:  # a look misses one that is just being started
        now, was_alone = time.monotonic(), not found
        if abs((total_s := _cpu_seconds(found)) - used_s) > _BUSY * IDLE_S:
            used_s, worked = total_s, now
        if now > min(worked + IDLE_S, began + LIMIT_S) or is_hurried():
            break
        time.sleep(_POLL_S)
    return {process.pid: command for process, command in found.items() if _may_run_python(process, command)}


def _members(journal: Path, harmless: Collection[int]) -> Iterator[tuple[psutil.Process, str]]:
    """A program has the journal's name in its variables, and a fork has the journal open, whoever its parent now is."""
    own = psutil.Process()
    for pid in set(psutil.pids()) - {own.pid, *harmless}:
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if process.create_time() >= own.create_time() and (
                journal.name in process.environ().get(VARIABLE, "")
                or any(journal.name in file.path for file in process.open_files())
            ):
                words, parent = process.cmdline(), process.parent()
                if not _SERVERS.search(" ".join(words)) or (parent and parent.cmdline() == words):
                    yield process, " ".join(words)


def _cpu_seconds(processes: Collection[psutil.Process]) -> float:
    """With that of their compilers."""
    seconds: dict[int, float] = {}
    for process in processes:
        with contextlib.suppress(psutil.Error):
            seconds |= {each.pid: sum(each.cpu_times()[:2]) for each in (process, *process.children(recursive=True))}
    return sum(seconds.values())


def _may_run_python(process: psutil.Process, command: str) -> bool:
    with contextlib.suppress(psutil.Error):
        command = f"{process.exe()} {command}"
    return bool(_MAY_RUN_PYTHON.search(command))
