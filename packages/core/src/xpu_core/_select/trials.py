"""The `build` argument of a policy: the trial builds of one kernel for one target."""

from __future__ import annotations

import statistics
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from xpu_core._backends.protocol import Artifact, Backend
from xpu_core._build.workers.pool import Workers
from xpu_core._config.model import KernelConfig
from xpu_core._model.errors import BuildError, XpuCoreError
from xpu_core._model.locks import cached_property
from xpu_core._model.targets import Target, register_file
from xpu_core._model.types import Build
from xpu_core._model.variants import Variant, check_variant
from xpu_core._report.model import TrialReport
from xpu_core._report.profile import Profile
from xpu_core._triton.ir.analysis import Analysis, digest

if TYPE_CHECKING:
    from xpu_core._triton.source import Source

#: Times builds on the arguments of a real launch: samples in milliseconds for each, or why it cannot.
Timer = Callable[[Sequence[Artifact]], "list[list[float]] | str"]


class Trials:
    """Builds each variant once, in the caller's thread or in the background, and keeps the outcome."""

    def __init__(
        self,
        backend: Backend[Any],
        source: Source,
        target: Target,
        entry: KernelConfig,
        *,
        workers: Workers,
        activity: AbstractContextManager[None],
        on_miss: Callable[[], None],
    ) -> None:
        self.source, self.target = source, target
        self.num_warps = entry.num_warps or source.kernel.num_warps
        self.sub_group_size = entry.sub_group_size or source.kernel.sub_group_size
        self.grf_mode = entry.grf_mode or source.kernel.grf_mode
        #: How many native builds ran in this process, rather than coming from the cache.
        self.builds = 0
        self.timer: Timer | None = None
        self.times_ms: dict[Variant, float] = {}
        self._backend, self._activity, self._on_miss = backend, activity, on_miss
        self._workers = workers
        self.config_pins_warps = bool(entry.num_warps or entry.sub_group_size)
        self._lock = threading.Lock()
        self._futures: dict[Variant, Future[Build]] = {}
        self._artifacts: dict[Variant, Artifact] = {}
        self._analyses: dict[Variant, Analysis] = {}
        self._profile_errors: list[XpuCoreError] = []

    def variant(self, mode: str | int, num_warps: int | None = None, sub_group_size: int | None = None) -> Variant:
        """Complete a variant with the kernel's own warps and lanes. Raises `LimitError` if the target cannot run it."""
        num_warps = self.num_warps if num_warps is None else num_warps
        lanes = self.sub_group_size if sub_group_size is None else sub_group_size
        variant = Variant(register_file(self.target).resolve_mode(mode, num_warps), num_warps, lanes)
        check_variant(self.source.kernel.name, variant, self.target, lanes_may_shrink=True)
        return variant

    def __call__(self, mode: str | int, num_warps: int | None = None, sub_group_size: int | None = None) -> Build:
        return self._begin(self.variant(mode, num_warps, sub_group_size), in_background=False).result()

    def start(self, mode: str | int, num_warps: int | None = None, sub_group_size: int | None = None) -> Future[Build]:
        return self._begin(self.variant(mode, num_warps, sub_group_size), in_background=True)

    def artifact(self, variant: Variant) -> Artifact:
        self._begin(variant, in_background=False).result()
        return self._artifacts[variant]

    def front_end(self) -> str:
        """The kernel as written, as Triton IR."""
        return self._backend.front_end(self.source, self.target, self.variant(self.grf_mode))

    def analysis(self, variant: Variant) -> Analysis:
        """The facts that the variant's IR gives. It runs Triton's stages, but no native compiler."""
        if variant not in self._analyses:
            self._analyses[variant] = self._backend.analyse(self.source, self.target, variant)
        return self._analyses[variant]

    @property
    def live_bytes(self) -> int:
        return self.analysis(self.variant("default")).live_bytes

    @property
    def idle_workers(self) -> int:
        return self._workers.idle

    def spills_in_loop(self, variant: Variant) -> bool | None:
        artifact = self.artifact(self.variant(*variant))
        try:
            return self._backend.spills_in_loop(artifact)
        except XpuCoreError as error:
            self._profile_errors.append(error)
            return None

    def profile(self, variant: Variant) -> Profile:
        return self._backend.profile(self.source, self.artifact(variant))

    def time(self, variants: Sequence[Variant]) -> list[list[float]] | str:
        if self.timer is None:
            return "only a policy that is marked as timed gets a launch to time"
        variants = [self.variant(*variant) for variant in variants]
        artifacts = [self.artifact(variant) for variant in variants]
        samples = artifacts and (artifacts[0].analysis.unrepeatable or self.timer(artifacts))
        if samples and not isinstance(samples, str):
            self.times_ms.update(zip(variants, map(statistics.median, samples), strict=True))
        return samples or []

    @cached_property
    def warps_pinned(self) -> str | None:
        if self.config_pins_warps:
            return "the config sets them"
        if self.source.warps_pinned:
            return self.source.warps_pinned
        if named := next((name for name in self.source.signature.names if "warp" in name.lower()), None):
            return f"it has a parameter named {named}"
        own = self.variant("default")
        if reason := self.analysis(own).warp_bound:
            return reason
        other = own._replace(num_warps=own.num_warps * 2)
        if own.sub_group_size == 32 and 16 in self.target.sub_group_sizes:
            other = Variant(own.mode, own.num_warps * 4, 16)
        try:
            digests = {digest(self._backend.front_end(self.source, self.target, v)) for v in (own, other)}
        except Exception:  # a static_assert on the warps, say
            return "it does not compile with other warps"
        return "it reads its own number of warps" if len(digests) > 1 else None

    def wait(self) -> None:
        futures.wait(list(self._futures.values()))

    def forget_failures(self) -> None:
        """Drop the failed trials, so that asking for one of them builds it again."""
        with self._lock:
            self._futures = {v: f for v, f in self._futures.items() if not f.done() or not f.exception()}
            self._profile_errors.clear()

    @property
    def interrupted(self) -> bool:
        """Whether a compiler crashed or was stopped during a trial, which might not happen the next time."""
        errors = [*(future.exception() for future in self._futures.values()), *self._profile_errors]
        return any(isinstance(error, BuildError) and (error.stopped or error.crashed) for error in errors)

    def history(self) -> list[TrialReport]:
        return [self.report(variant) for variant in self._futures]

    def report(self, variant: Variant) -> TrialReport:
        """The record of a finished trial. A target that is no GPU has no mode, registers, spill or occupancy."""
        future = self._futures[variant]
        if error := future.exception():
            cause = error.cause if isinstance(error, BuildError) else str(error)
            return TrialReport(mode=variant.mode, num_warps=variant[1], sub_group_size=variant[2], error=cause)
        build = future.result()
        record = TrialReport(
            mode="default",
            num_warps=build.num_warps,
            sub_group_size=build.sub_group_size,
            local_memory_bytes=build.program.local_memory_bytes,
            build_seconds=build.build_seconds,
            time_ms=self.times_ms.get(variant),
        )
        figures = {"grf": build.registers, "spill_bytes": build.spill_bytes, "occupancy": build.occupancy}
        return record.model_copy(update={"mode": variant.mode, **figures}) if self.target.is_gpu else record

    def _begin(self, variant: Variant, *, in_background: bool) -> Future[Build]:
        with self._lock:
            if known := self._futures.get(variant):
                return known
            future: Future[Build] = Future()
            future.set_running_or_notify_cancel()
            self._futures[variant] = future
        if in_background:
            threading.Thread(target=self._build, args=(variant, future), daemon=True).start()
        else:
            self._build(variant, future)
        return future

    def _build(self, variant: Variant, future: Future[Build]) -> None:
        try:
            with self._activity:
                self._artifacts[variant] = self._backend.build(self.source, self.target, variant, self._count_build)
        except BaseException as error:  # it is raised in the thread that asks for the result
            future.set_exception(error)
        else:
            future.set_result(self._artifacts[variant].build)

    def _count_build(self) -> None:
        with self._lock:
            self.builds += 1
        self._on_miss()
