"""The process-wide set of workers, and the handle through which plugins use it."""

from __future__ import annotations

import atexit
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from xpu_core._build.cache import Cache
from xpu_core._build.keys import code_of, key_of
from xpu_core._build.workers.process import WorkerProcess
from xpu_core._model.errors import BuildError
from xpu_core._model.locks import ProcessLock

Result = TypeVar("Result")
_Kind = tuple[str, frozenset[tuple[str, str | None]], tuple[str, ...]]


class _Pool:
    """The process's workers. Idle ones outlive a runtime, so that the next runtime need not start new ones."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: dict[_Kind, list[WorkerProcess]] = defaultdict(list)
        self._all: set[WorkerProcess] = set()
        atexit.register(self._close)
        os.register_at_fork(after_in_child=self._disown)

    def take(self, kind: _Kind) -> WorkerProcess:
        with self._lock:
            while self._idle[kind]:
                worker = self._idle[kind].pop()
                if worker.usable:
                    return worker
                worker.kill()
                self._all.discard(worker)
                worker.close_files()
            worker = WorkerProcess(kind[0], dict(kind[1]), kind[2])
            self._all.add(worker)
            return worker

    def give_back(self, kind: _Kind, worker: WorkerProcess) -> None:
        with self._lock:
            self._idle[kind].append(worker)

    def _close(self) -> None:
        for worker in list(self._all):
            worker.kill()
            worker.close_files()

    def _disown(self) -> None:
        """In a forked child: forget the parent's workers, without ending them."""
        for worker in self._all:
            worker.close_files()
        # Kept referenced: collecting the handle of a process that is not our child would warn.
        self._parents_workers = self._all
        self._lock, self._idle, self._all = threading.Lock(), defaultdict(list), set()


_pool: _Pool | None = None
_pool_lock = ProcessLock()


def _shared_pool() -> _Pool:
    global _pool
    if _pool is None:
        with _pool_lock():
            _pool = _pool or _Pool()
    return _pool


class WorkerReply(NamedTuple):
    """What a worker function returned, and all that it printed."""

    values: Any
    data: bytes
    log: str


class Workers:
    """Runs functions in long-lived processes, a limited number at a time, under a time limit."""

    def __init__(self, count: int, timeout_s: float, *, _cache: Cache | None = None) -> None:
        self._count = count
        self._cache = _cache
        self._timeout_s = timeout_s
        self._interruptions = 0
        self._begin_in_this_process()

    def run(
        self,
        function: str,
        arguments: Mapping[str, Any],
        data: bytes = b"",
        *,
        env: Mapping[str, str | None] | None = None,
        python: Sequence[str] = (),
        cache_key: str | None = None,
    ) -> WorkerReply:
        """Call `module:function(arguments, data)`, which returns JSON values and bytes.

        Calls with the same module, `env` and `python` share processes. None in `env` unsets a variable, and `python` is
        another command that starts this interpreter. An exception in the function, a crash and a time-out all raise
        `BuildError`. With a `cache_key` the reply is kept in the runtime's cache. The function's input and the code of
        its package are added to that key, which must cover all else that the reply depends on.
        """
        if cache_key is not None and self._cache:
            module = function.partition(":")[0]
            key = key_of(code_of(module.rpartition(".")[0] or module), function, arguments, data, cache_key)
            reply = self._cache.fetch(
                "fact", key, lambda: self.run(function, arguments, data, env=env, python=python)[:2]
            )
            return WorkerReply(*reply, "")
        if self._pid != os.getpid():
            self._begin_in_this_process()
        kind, pool, interruptions = _kind(function, env, python), _shared_pool(), self._interruptions
        with self._slots:
            if interruptions != self._interruptions:
                raise BuildError("the build was interrupted", stopped=True)
            worker = pool.take(kind)
            self._busy.add(worker)
            try:
                return WorkerReply(*worker.call(function.partition(":")[2], arguments, data, self._timeout_s))
            except BaseException as error:
                if not isinstance(error, Exception):  # interrupted, with the answer still on its way
                    worker.kill()
                raise
            finally:
                self._busy.discard(worker)
                pool.give_back(kind, worker)

    def warm(self, function: str, *, env: Mapping[str, str | None] | None = None, python: Sequence[str] = ()) -> None:
        """Start processes for `function` until two are idle, for builds that run side by side. It does not wait."""
        kind, pool = _kind(function, env, python), _shared_pool()
        for worker in [pool.take(kind) for _ in range(min(self._count, 2))]:
            pool.give_back(kind, worker)

    @property
    def idle(self) -> int:
        """How many more calls could run now."""
        return self._count - len(self._busy)

    def _interrupt(self) -> None:
        """Make every call that is running or waiting raise `BuildError`, as after Ctrl-C."""
        self._interruptions += 1
        for worker in list(self._busy):
            worker.kill()

    def _begin_in_this_process(self) -> None:
        self._slots = threading.BoundedSemaphore(self._count)
        self._busy: set[WorkerProcess] = set()
        self._pid = os.getpid()


def retrying_a_crash(build: Callable[[], Result]) -> Result:
    """Build again after a crash. A caller that caches what a crash means needs to know that it was no accident."""
    try:
        return build()
    except BuildError as error:
        if not error.crashed:
            raise
    return build()


def _kind(function: str, env: Mapping[str, str | None] | None, python: Sequence[str]) -> _Kind:
    return function.partition(":")[0], frozenset((env or {}).items()), tuple(python)
