"""The inside of a worker: answer calls until they stop coming. Run as a script, so that it starts quickly."""

from __future__ import annotations

import ctypes
import fcntl
import importlib
import json
import os
import resource
import signal
import sys
import tempfile
from multiprocessing.connection import Connection


def _die_with_owner(lifeline: int) -> None:
    # When the owner's end of this pipe closes, the kernel sends SIGIO, which ends even a compiler that holds the GIL.
    # It goes to the process group, so a compiler that the worker started ends too.
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def main(channel: int, lifeline: int, module_name: str, idle_s: float) -> None:
    _die_with_owner(lifeline)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    libc = ctypes.CDLL(None)
    connection = Connection(channel)
    sys.path[:] = json.loads(connection.recv_bytes())
    module = importlib.import_module(module_name)
    while connection.poll(idle_s):
        function, arguments = json.loads(connection.recv_bytes())
        data = connection.recv_bytes()
        try:
            values, data = getattr(module, function)(arguments, data)
            reply = {"values": values}
        except Exception as error:
            cause = getattr(error, "cause", None) or f"{type(error).__name__}: {error}"
            fate = {name: getattr(error, name, False) for name in ("crashed", "stopped")}
            if isinstance(error, OSError | MemoryError):  # the machine's fault, and not the kernel's
                cause += f". Check that memory is free, and that the temporary folder {tempfile.tempdir} can be written"
                fate["stopped"] = True
            reply, data = {"error": cause, "log": getattr(error, "log", ""), "fate": fate}, b""
        sys.stdout.flush()
        libc.fflush(None)
        connection.send_bytes(json.dumps(reply).encode())
        connection.send_bytes(data)


if __name__ == "__main__":
    del sys.path[0]
    try:
        main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], float(sys.argv[4]))
    except (EOFError, ConnectionError):
        os._exit(0)
