"""Each process of a run logs its decisions as it makes them, so that they survive a crash or a kill.

A journal is a folder with one JSON Lines file per process. The first line names the process, each further line holds a
partial report, and the last marks a clean exit. A file without that mark makes the report incomplete.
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
_RANK_VARIABLES = (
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
    for names in _RANK_VARIABLES:
        rank, count = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and count.isdecimal():
            return {"ranks": (int(rank),), "world_size": int(count)}
    return {}


def _name(pid: int, command: str) -> str:
    return f"{pid} ({ascii(command)[1:-1]:.100})"


class Journal:
    """Writes this process's file in each of `folders`, one per enclosing run. A forked child opens its own."""

    def __init__(self, folders: Sequence[Path], report: Callable[[], Report], command: str) -> None:
        self._folders, self._report, self._command = folders, report, command
        self._files: dict[int, list[int]] = {}
        self._lock = ProcessLock()
        self._blank = report().model_copy(
            update=dict.fromkeys(("kernels", "autotuned", "notes", "check_findings", "memory"), ())
        )
        self._write(_Line(report=report()))
        exit_now = os._exit

        def end_and_exit(status: int) -> None:
            """Forked children leave through `os._exit`, which skips `atexit` handlers."""
            try:
                if not status:
                    self.end()
            finally:
                exit_now(status)

        os._exit = end_and_exit  # type: ignore[assignment]
        atexit.register(self.end)

    def begin(self) -> None:
        """Create this process's files. From now on, its death without `end` makes the report incomplete."""
        with self._lock():
            if os.getpid() not in self._files:
                self._files[os.getpid()] = [file for folder in self._folders for file in self._open(folder)]
                name = _name(os.getpid(), self._command)
                self._write(_Line(process=name, report=self._blank.model_copy(update=_rank())))

    def add(self, **parts: tuple[object, ...]) -> None:
        """Log a partial report. The keywords are fields of `Report`, such as `kernels` or `notes`."""
        self._write(_Line(report=self._blank.model_copy(update=parts | _rank())))

    def end(self) -> None:
        if os.getpid() in self._files:
            report = self._report()
            last = self._blank.model_copy(update={"notes": report.notes, "memory": report.memory})
            self._write(_Line(report=last, ended=True))

    def _open(self, folder: Path) -> list[int]:
        """Create and lock a file, or none on failure. The lock shows readers that this process is alive.

        A pool worker's SIGTERM is a normal exit. `faulthandler` records it in a `.stack` file, even during native code.
        """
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
                except OSError as error:  # the file gets no end mark, so the report is marked incomplete
                    self._files[os.getpid()].remove(file)
                    print(f"xpu-core: the journal cannot be written: {error.strerror}", file=sys.stderr)


def read_journal(
    folder: Path, *, own: Report | None = None, leftovers: Mapping[int, str] | None = None
) -> list[Report]:
    """A report for each process, oldest first. `leftovers` maps the ids of live processes to their commands.

    A process that writes to this journal must pass its report as `own`. Reading its own file would release its lock, as
    POSIX drops a process's locks when it closes any descriptor of the file.
    """
    reports, unreported = [own] if own else [], dict(leftovers or {})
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
            if not any(line.ended for line in lines) and not _was_ended_by_pool(path.with_suffix(".stack")):
                fate = "had not ended" if is_alive else "died before it reported all its kernels"
                report = report.incomplete(f"process {lines[0].process} {fate}")
                unreported = {
                    pid: text for pid, text in unreported.items() if not lines[0].process.startswith(f"{pid} ")
                }
            reports.append(report)
    for pid, command in unreported.items() if reports else ():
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
    """`multiprocessing.Pool` routinely ends its workers with SIGTERM, even while they start or exit."""
    processes = sys.modules.get("multiprocessing.process")
    return processes is not None and "PoolWorker" in processes.current_process().name


def _was_ended_by_pool(stack: Path) -> bool:
    return stack.exists() and stack.stat().st_size > 0
