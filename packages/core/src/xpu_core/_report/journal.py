"""Each process of a run writes down its decisions as it makes them, so that they outlive it however it ends.

A journal is a folder with a file of JSON lines for each process: who it is, a report for each decision, and its end.
"""

from __future__ import annotations

import atexit
import errno
import faulthandler
import fcntl
import os
import signal
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from xpu_core._formats.files import read_bytes
from xpu_core._model.errors import FormatError, MissingComponentError
from xpu_core._model.locks import ProcessLock
from xpu_core._report.model import MAX_BYTES, Report, merge_reports

FOLDER_PREFIX = "xpu-core-journal-"
#: The variables with which torchrun, MPI and Slurm tell a process its rank, and how many there are.
_RANKS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


class _Line(BaseModel):
    format: Literal[1] = 1
    process: str = ""
    report: Report | None = None
    ended: bool = False


def new_folder() -> Path:
    try:
        return Path(tempfile.mkdtemp(prefix=FOLDER_PREFIX))
    except OSError as error:
        raise MissingComponentError(f"The temporary folder is unusable: {error}. Set TMPDIR to another") from None


def _rank() -> dict[str, object]:
    for names in _RANKS:
        rank, count = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and count.isdecimal():
            return {"ranks": (int(rank),), "world_size": int(count)}
    return {}


def _name(pid: int, command: str) -> str:
    return f"{pid} ({ascii(command)[1:-1]:.100})"


class Journal:
    """A process's side. A forked child gets files of its own once it has something to tell."""

    def __init__(self, folders: Sequence[Path], report: Callable[[], Report], command: str) -> None:
        self._folders, self._report, self._command = folders, report, command
        self._files: dict[int, list[int]] = {}
        self._lock = ProcessLock()
        self._blank = report().model_copy(update={"kernels": (), "notes": (), "check_findings": ()})
        self._write(_Line(report=report()))
        exit_now = os._exit

        def end_and_exit(status: int) -> None:
            """Forked children end this way, with no `atexit`."""
            try:
                if not status:
                    self.end()
            finally:
                exit_now(status)

        os._exit = end_and_exit  # type: ignore[assignment]
        atexit.register(self.end)

    def begin(self) -> None:
        """From now on, this process is missed if it dies."""
        with self._lock():
            if os.getpid() not in self._files:
                self._files[os.getpid()] = [file for folder in self._folders for file in self._open(folder)]
                name = _name(os.getpid(), self._command)
                self._write(_Line(process=name, report=self._blank.model_copy(update=_rank())))

    def add(self, **parts: tuple[object, ...]) -> None:
        """Some of a report's `kernels`, `notes`, `unbuilt`, `checked` or `check_findings`."""
        self._write(_Line(report=self._blank.model_copy(update=parts | _rank())))

    def end(self) -> None:
        if os.getpid() in self._files:
            self._write(_Line(report=self._blank.model_copy(update={"notes": self._report().notes}), ended=True))

    def _open(self, folder: Path) -> list[int]:
        """The lock tells the reader that this process lives. A pool's SIGTERM leaves a stack beside the file."""
        path, flags = folder / f"{time.time_ns()}-{uuid.uuid4().hex}.jsonl", os.O_WRONLY | os.O_CREAT | os.O_APPEND
        try:
            file, stack = (os.open(each, flags, 0o600) for each in (path, path.with_suffix(".stack")))
        except OSError as error:
            print(f"xpu-core: this process cannot report to its parent's journal: {error}", file=sys.stderr)
            return []
        fcntl.lockf(file, fcntl.LOCK_EX)
        if _is_pool_worker() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            faulthandler.register(signal.SIGTERM, stack, chain=True)
        return [file]

    def _write(self, line: _Line) -> None:
        self.begin()
        with self._lock():
            for file in list(self._files[os.getpid()]):
                try:
                    os.write(file, line.model_dump_json().encode() + b"\n")
                except OSError as error:  # it then never ends, so the report is known to be incomplete
                    self._files[os.getpid()].remove(file)
                    print(f"xpu-core: the journal cannot be written: {error.strerror}", file=sys.stderr)


def read_journal(
    folder: Path, *, own: Report | None = None, leftovers: Mapping[int, str] | None = None
) -> list[Report]:
    """A report for each process, oldest first. `leftovers` has the command lines of those that are known to live on.

    Closing a file drops the locks that a process has on it. So one that has a journal here gives its report as `own`.
    """
    reports, unheard = [own] if own else [], dict(leftovers or {})
    for path in sorted(folder.glob("*.jsonl"))[own is not None :]:
        is_alive = _is_locked(path)
        lines = []
        for text in read_bytes(path, MAX_BYTES).split(b"\n")[:-1]:  # the last may be cut short
            try:
                lines.append(_Line.model_validate_json(text))
            except ValidationError:
                raise FormatError(f"{path} is damaged, or is not a part of a journal of this xpu-core") from None
        if parts := [line.report for line in lines if line.report]:
            report = merge_reports(parts)
            if not any(line.ended for line in lines) and not _was_dismissed(path.with_suffix(".stack")):
                fate = "had not ended" if is_alive else "died before it reported all its kernels"
                report = report.incomplete(f"process {lines[0].process} {fate}")
                unheard = {pid: text for pid, text in unheard.items() if not lines[0].process.startswith(f"{pid} ")}
            reports.append(report)
    for pid, command in unheard.items() if reports else ():
        reports[0] = reports[0].incomplete(f"process {_name(pid, command)} had not ended")
    return reports


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno in (errno.EACCES, errno.EAGAIN)
    return False


def _is_pool_worker() -> bool:
    """A `multiprocessing.Pool` ends its workers with SIGTERM, also those that are starting or already leaving."""
    processes = sys.modules.get("multiprocessing.process")
    return processes is not None and "PoolWorker" in processes.current_process().name


def _was_dismissed(stack: Path) -> bool:
    return stack.exists() and stack.stat().st_size > 0
