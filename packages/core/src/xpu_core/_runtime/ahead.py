"""Builds that `Runtime.prebuild` has started, which run while the program goes on."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor

from xpu_core._runtime.pipeline import Pipeline


class BuildsAhead:
    def __init__(self, workers: int) -> None:
        self._threads = 4 * workers  # so that no worker idles while threads run the front end, or load a build
        #: By process, as a forked child has none of its parent's threads.
        self._pools: dict[int, ThreadPoolExecutor] = {}

    def start(self, pipeline: Pipeline) -> None:
        pool = self._pools.setdefault(os.getpid(), ThreadPoolExecutor(self._threads, "xpu-core-ahead"))
        pool.submit(pipeline.prepare)

    def close(self) -> None:
        """Drop the builds that have not begun, and wait for the others, which need Triton as the runtime has it."""
        if pool := self._pools.pop(os.getpid(), None):
            pool.shutdown(cancel_futures=True)
