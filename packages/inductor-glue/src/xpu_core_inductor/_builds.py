"""The kernels of one graph, built on threads while Inductor goes on writing the next ones."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from xpu_core import Runtime
from xpu_core_inductor._choice import Choice, TileSearch
from xpu_core_inductor._inductor import options
from xpu_core_inductor._inductor.autotuner import Kernel, load_autotuner, name_ops
from xpu_core_inductor._tiles import for_cpu

_TIMED_ON_CPU = 3
_LESS_FUSED = "LESS_FUSED"
_LESS_FUSED_NOTE = "Its graph is fused less than usual, as one kernel spilled with any blocks."


class OverfusedError(Exception):
    """Ends an attempt at a graph, so that the next one can fuse less."""


class Builds:
    """Takes the place of Inductor's compile workers. The threads only wait: the runtime's processes do the work."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.label = ""
        #: Whether the last attempt ended in `OverfusedError`.
        self.gave_up = False
        self._may_give_up = False
        self._loaded: list[Kernel] = []
        self._started: dict[str, tuple[Kernel, Future[Choice]]] = {}
        self._pool: ThreadPoolExecutor | None = None

    @contextlib.contextmanager
    def attempt(self, *, may_give_up: bool = False, less_fused: bool = False) -> Iterator[None]:
        """Around a compilation. With `may_give_up`, nothing is loaded or reported unless every kernel fits."""
        outer = self._may_give_up, self.label
        self._may_give_up, self.label, self.gave_up = may_give_up, _LESS_FUSED * less_fused, False
        try:
            yield
        finally:
            self._may_give_up, self.label = outer
            for kernel, _ in self._started.values():
                kernel.abandoned = True
            self._started.clear()
            if self._pool:
                self._pool.shutdown(wait=False, cancel_futures=True)
                self._pool = None

    @property
    def _loads_last(self) -> bool:
        """Loading reports a kernel, and its profile names ops that are known only once the whole graph is written."""
        return self._may_give_up or self.runtime.config.profile

    def adopt(self, autotuner: Any) -> Any:
        return Kernel(autotuner, self).autotuner

    def start(self, name: str, source: str) -> Any:
        key = source.strip()
        if key not in self._started:
            kernel = load_autotuner(name, source).xpu_core_kernel
            work = self._choose if self._loads_last else self.prepare
            self._started[key] = kernel, self._threads().submit(work, kernel)
        return self._started[key][0].autotuner

    def finish(self, scope: dict[str, Any]) -> None:
        choices = {kernel: future.result() for kernel, future in self._started.values()}
        self._started.clear()
        if self._may_give_up:
            self.gave_up = any(choice.overfused for choice in choices.values())
            if self.gave_up:
                raise OverfusedError
        if self.runtime.config.profile:
            name_ops(scope)
        if self._loads_last:
            list(self._threads().map(self._load, choices, choices.values()))
        for kernel in choices:
            kernel.make_launchers()
        self._loaded += choices

    def prepare(self, kernel: Kernel) -> Choice:
        choice = self._choose(kernel)
        self._load(kernel, choice)
        return choice

    def move_to(self, runtime: Runtime) -> None:
        """Let another runtime with the same settings take over, so that its plugins and its report see the kernels."""
        self.runtime = runtime
        for kernel in self._loaded:
            kernel.reload()

    def _choose(self, kernel: Kernel) -> Choice:
        runtime, candidates = self.runtime, kernel.candidates
        with kernel.on_device():
            target, can_time = runtime.target, options.can_time(runtime)
        if kernel.origin == "user" and runtime.config.autotune == "best":
            can_time = False  # a graph has no launch to rank by, so the first config that does not spill is taken
        if can_time and kernel.origin == "user":
            return Choice(candidates)  # as in eager mode, a config that spills may be the fastest
        if target is not None:
            policy = runtime.policy_for(kernel.name, kernel.origin)
            search = TileSearch(kernel.name, kernel.shape, kernel.builder, target, runtime.config, policy)
            if can_time:
                return search.to_time(candidates, deterministic=kernel.deterministic)
            return search.choose(candidates)
        if kernel.shape.kind == "fixed":
            timed = len(candidates) if kernel.exhaustive else _TIMED_ON_CPU
            return Choice(candidates[: timed if can_time else 1])
        return Choice([for_cpu(candidates[0], kernel.shape)])

    def _load(self, kernel: Kernel, choice: Choice) -> None:
        notes = [_LESS_FUSED_NOTE * (kernel.label == _LESS_FUSED), choice.note]
        kernel.load(choice.tiles, " ".join(filter(None, notes)))

    def _threads(self) -> ThreadPoolExecutor:
        self._pool = self._pool or ThreadPoolExecutor(self.runtime.config.workers + 1, "xpu-core-inductor")
        return self._pool
