"""Work that needs this process's objects and memory, and must not change them."""

from __future__ import annotations

import faulthandler
import os
import resource
import signal
import warnings
from collections.abc import Callable
from multiprocessing.connection import Pipe

_MAX_CAUSE = 200


def run_forked(work: Callable[[], None], timeout_s: float) -> str | None:
    """Run `work` in a silent child. Returns why it did not finish, if it did not."""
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
            work()
            writer.send(None)
        except BaseException as error:
            writer.send(" ".join(f"{type(error).__name__}: {error}".split())[:_MAX_CAUSE])
        finally:
            os._exit(0)
    writer.close()
    try:
        with reader:
            return reader.recv() if reader.poll(timeout_s) else f"it took more than {timeout_s:g} s"
    except EOFError:
        return "it crashed"
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
