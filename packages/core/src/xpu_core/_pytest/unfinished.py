"""Threads and processes that tests leave running. They could still launch kernels after pytest's verdict."""

from __future__ import annotations

import multiprocessing
import threading
import time
from concurrent.futures import thread as thread_pools
from typing import Any

from xpu_core._report.leftovers import LIMIT_S


def join_threads() -> list[str]:
    """Wait for non-daemon threads, except those of executor pools. Returns the names of any still running."""
    deadline = time.monotonic() + LIMIT_S
    exempt = {threading.current_thread(), threading.main_thread(), *thread_pools._threads_queues, *_pool_managers()}
    threads = [thread for thread in threading.enumerate() if not thread.daemon and thread not in exempt]
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return [thread.name for thread in threads if thread.is_alive()]


def idle_workers() -> set[int]:
    """The ids of children that need no waiting for: daemons, such as a `DataLoader`'s, and workers of idle pools."""
    daemons = {child.pid for child in multiprocessing.active_children() if child.daemon and child.pid}
    return daemons | {pid for pool in _pool_managers() if not pool.pending_work_items for pid in pool.processes}


def _pool_managers() -> list[Any]:
    """The manager thread of each `ProcessPoolExecutor`, including joblib's copy of that class."""
    return [thread for thread in threading.enumerate() if type(thread).__name__ == "_ExecutorManagerThread"]
