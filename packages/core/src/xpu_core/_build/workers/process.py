"""Starts one worker process, and calls functions in it."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any

from _xpu_core_startup import VARIABLE
from xpu_core._build.memory_file import memory_file
from xpu_core._model.errors import BuildError

_SERVE = Path(__file__).with_name("serve.py")
#: A worker ends after this long with no call, and gives its memory back to a training run that has built all it needs.
IDLE_S = 300.0
_MAX_LOG_BYTES = 1 << 20


def _absolute(entry: str) -> str:
    with contextlib.suppress(FileNotFoundError):  # the program has deleted its working folder
        return os.path.abspath(entry)
    return os.devnull


class WorkerProcess:
    """Calls functions of one module in a child process, and keeps all that the child prints."""

    def __init__(self, module: str, env: Mapping[str, str | None], python: Sequence[str]) -> None:
        self._connection, theirs = Pipe()
        self._usable_until = time.monotonic() + IDLE_S / 2
        lifeline, write_end = os.pipe()
        self._lifeline = os.fdopen(write_end, "wb", buffering=0)
        self._output = os.fdopen(memory_file("worker's output"), "r+b", buffering=0)
        fcntl.fcntl(self._output, fcntl.F_SETFL, os.O_APPEND)  # after a truncation, the child writes at 0 again
        try:
            # Its own session keeps the terminal's Ctrl-C from reaching it: the owner decides what stops.
            self._process = subprocess.Popen(
                [*(python or [sys.executable]), str(_SERVE), str(theirs.fileno()), str(lifeline), module, str(IDLE_S)],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                pass_fds=(theirs.fileno(), lifeline),
                env={name: value for name, value in {**os.environ, **env, VARIABLE: ""}.items() if value is not None},
                start_new_session=True,
                cwd=None if os.path.isdir(_absolute(os.curdir)) else os.sep,
            )
        except OSError as error:
            raise BuildError(f"no process can be started for the compiler: {error}", stopped=True) from None
        finally:
            theirs.close()
            os.close(lifeline)
        with contextlib.suppress(ConnectionError):  # a child that died at once is reported by the first call
            self._connection.send_bytes(json.dumps([_absolute(entry) for entry in sys.path]).encode())

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    @property
    def usable(self) -> bool:
        """Alive, and far from the end of its idle time, so that it cannot leave just as a call arrives."""
        return self.alive and time.monotonic() < self._usable_until

    @property
    def ending(self) -> str:
        """The signal or the exit code with which the process ended, as text."""
        code = self._process.returncode
        return f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"

    def call(
        self, function: str, arguments: Mapping[str, Any], data: bytes, timeout_s: float
    ) -> tuple[Any, bytes, str]:
        """Return the function's values, its bytes and what it printed."""
        try:
            self._connection.send_bytes(json.dumps([function, arguments]).encode())
            self._connection.send_bytes(data)
            if not self._connection.poll(timeout_s):
                self.kill()
                cause = f"the compiler gave no answer in {timeout_s:g} s. Raise build_timeout_s, or use smaller blocks"
                raise BuildError(cause, log=self._take_output(), stopped=True)
            reply = json.loads(self._connection.recv_bytes())
            data = self._connection.recv_bytes()
        except (EOFError, ConnectionError):
            raise self._death() from None
        self._usable_until = time.monotonic() + IDLE_S / 2
        if "error" in reply:
            raise BuildError(reply["error"], log=reply["log"] + self._take_output(), **reply["fate"])
        return reply["values"], data, self._take_output()

    def kill(self) -> None:
        """End the process and all that it started. Any thread may call this."""
        if self.alive:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def close_files(self) -> None:
        """Close our ends of its pipes and send it no signal. A forked child must not end its parent's workers."""
        for file in (self._connection, self._lifeline, self._output):
            file.close()

    def _death(self) -> BuildError:
        deadline = time.monotonic() + 2
        while self.alive and time.monotonic() < deadline:
            time.sleep(0.005)
        self.kill()
        code = self._process.returncode
        stopped = -code in (signal.SIGKILL, signal.SIGTERM)
        remedy = "It may have run out of memory; try again" if stopped else "Try other block sizes or a newer compiler"
        cause = f"the compiler's process died ({self.ending}). {remedy}"
        return BuildError(cause, log=self._take_output(), crashed=not stopped, stopped=stopped)

    def _take_output(self) -> str:
        output = os.pread(self._output.fileno(), _MAX_LOG_BYTES, 0)
        self._output.truncate(0)
        return output.decode(errors="replace")
