"""Runs work in a forked child, which sees this process's objects and memory but cannot change them."""

from __future__ import annotations

import faulthandler
import os
import resource
import signal
import warnings
from collections.abc import Callable
from multiprocessing.connection import Pipe
from typing import TypeVar

_Result = TypeVar("_Result")
_MAX_CAUSE = 200


def run_forked(work: Callable[[], _Result], timeout_s: float) -> _Result | str:
    """Run `work` in a silent child process. Returns its result, or in words why it did not finish."""
    reader, writer = Pipe(duplex=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about other threads, whose locks the time limit covers
        child = os.fork()
    if not child:
        try:
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            warnings.simplefilter("ignore")
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            writer.send(work())
        except BaseException as error:
            writer.send(" ".join(f"{type(error).__name__}: {error}".split())[:_MAX_CAUSE])
        finally:
            os._exit(0)
    writer.close()
    try:
        with reader:
            outcome: _Result | str = reader.recv() if reader.poll(timeout_s) else f"it took more than {timeout_s:g} s"
            return outcome
    except EOFError:
        return "it crashed"
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
