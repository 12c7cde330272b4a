"""What tests have left running. pytest gives its verdict before Python's exit would wait for it, or end it."""

from __future__ import annotations

import multiprocessing
import threading
import time
from concurrent.futures import thread as thread_pools
from typing import Any

from xpu_core._report.leftovers import LIMIT_S


def join_threads() -> list[str]:
    """Wait for the threads that Python would wait for, but for those of pools. Returns the names of any that go on."""
    deadline = time.monotonic() + LIMIT_S
    exempt = {threading.current_thread(), threading.main_thread(), *thread_pools._threads_queues, *_pool_managers()}
    threads = [thread for thread in threading.enumerate() if not thread.daemon and thread not in exempt]
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return [thread.name for thread in threads if thread.is_alive()]


def idle_workers() -> set[int]:
    """The processes that only wait for this one to end, such as those of a `DataLoader`, or of a pool with no work."""
    daemons = {child.pid for child in multiprocessing.active_children() if child.daemon and child.pid}
    return daemons | {pid for pool in _pool_managers() if not pool.pending_work_items for pid in pool.processes}


def _pool_managers() -> list[Any]:
    """The thread of each `ProcessPoolExecutor`, and of joblib's copy of that."""
    return [thread for thread in threading.enumerate() if type(thread).__name__ == "_ExecutorManagerThread"]
