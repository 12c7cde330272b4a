"""Finding the build workers that a process of ours has started."""

import contextlib
import time
from pathlib import Path


def workers_of(parent, module=""):
    found = []
    for task in Path(f"/proc/{parent}/task").iterdir():
        with contextlib.suppress(OSError):
            found += map(int, (task / "children").read_text().split())
    return [pid for pid in found if "workers/serve.py" in _command(pid) and module in _command(pid)]


def _command(pid):
    try:
        return Path(f"/proc/{pid}/cmdline").read_text()  # empty once the process has ended
    except OSError:
        return ""


def wait_until_gone(pids):
    """Return those that are still running after a generous wait."""
    deadline = time.monotonic() + 20
    while any(map(_command, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return [pid for pid in pids if _command(pid)]
