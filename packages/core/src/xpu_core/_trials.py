"""The `build` argument of `xpu_select_grf`: the trial builds of one kernel for one target."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from typing import TYPE_CHECKING

from xpu_core._errors import BuildError
from xpu_core._report.model import TrialReport
from xpu_core._targets import Target
from xpu_core._triton import ttir
from xpu_core._types import Build
from xpu_core._variants import Variant, check_variant, resolve_mode

if TYPE_CHECKING:
    from xpu_core._config.model import KernelConfig
    from xpu_core._toolchain import Artifact, Toolchain
    from xpu_core._triton.lowering import Lowered
    from xpu_core._triton.source import Source

#: Times builds on the arguments of a real launch: samples in milliseconds for each, or why it cannot.
Timer = Callable[[Sequence["Artifact"]], "list[list[float]] | str"]


class Trials:
    """Builds each variant once, in the caller's thread or beside it, and keeps the outcome."""

    def __init__(
        self, toolchain: Toolchain, source: Source, target: Target, entry: KernelConfig, on_miss: Callable[[], None]
    ) -> None:
        self.source, self.target = source, target
        self.num_warps = entry.num_warps or source.kernel.num_warps
        self.sub_group_size = entry.sub_group_size or source.kernel.sub_group_size
        #: Native builds that really ran.
        self.builds = 0
        self.timer: Timer | None = None
        self.times_ms: dict[Variant, float] = {}
        self._toolchain, self._on_miss = toolchain, on_miss
        self.config_pins_warps = bool(entry.num_warps or entry.sub_group_size)
        self._lock = threading.Lock()
        self._futures: dict[Variant, Future[Build]] = {}
        self._artifacts: dict[Variant, Artifact] = {}
        self._lowered: dict[Variant, Lowered] = {}

    def variant(self, mode: str | int, num_warps: int | None = None, sub_group_size: int | None = None) -> Variant:
        """Fill in what is left out, and refuse what the target cannot run."""
        num_warps = self.num_warps if num_warps is None else num_warps
        lanes = self.sub_group_size if sub_group_size is None else sub_group_size
        variant = Variant(resolve_mode(mode, num_warps, self.target), num_warps, lanes)
        check_variant(self.source.kernel.name, variant, self.target, lanes_may_shrink=True)
        return variant

    def __call__(self, mode: str | int, num_warps: int | None = None, sub_group_size: int | None = None) -> Build:
        return self._begin(self.variant(mode, num_warps, sub_group_size), beside=False).result()

    def start(self, mode: str | int, num_warps: int | None = None, sub_group_size: int | None = None) -> Future[Build]:
        return self._begin(self.variant(mode, num_warps, sub_group_size), beside=True)

    def artifact(self, variant: Variant) -> Artifact:
        self._begin(variant, beside=False).result()
        return self._artifacts[variant]

    def lowered(self, variant: Variant) -> Lowered:
        """Triton's output alone, with no native build."""
        if variant not in self._lowered:
            self._lowered[variant] = self._toolchain.lower(self.source, self.target, variant)
        return self._lowered[variant]

    @functools.cached_property
    def warps_pinned(self) -> str | None:
        if self.config_pins_warps:
            return "the config sets them"
        if self.source.warps_pinned:
            return self.source.warps_pinned
        if named := next((name for name in self.source.signature.names if "warp" in name.lower()), None):
            return f"it has a parameter named {named}"
        own = self.variant("default")
        if reason := self.lowered(own).warp_bound:
            return reason
        other = own._replace(num_warps=own.num_warps * 2)
        if self.target.kind != "cuda":
            other = Variant(own.mode, own.num_warps * 4, 16) if own.sub_group_size == 32 else other
        try:
            digests = {ttir.digest(self._toolchain.front_end(self.source, self.target, v)) for v in (own, other)}
        except Exception:  # a static_assert on the warps, say
            return "it does not compile with other warps"
        return "it reads its own number of warps" if len(digests) > 1 else None

    def wait(self) -> None:
        futures.wait(list(self._futures.values()))

    def forget_failures(self) -> None:
        """Let a later attempt build again what failed."""
        with self._lock:
            self._futures = {v: f for v, f in self._futures.items() if not f.done() or not f.exception()}

    @property
    def disturbed(self) -> bool:
        """Whether a trial ended for a reason that may not recur."""
        errors = [future.exception() for future in self._futures.values()]
        return any(isinstance(error, BuildError) and error.stopped for error in errors)

    def history(self) -> list[TrialReport]:
        return [self._report(variant, future) for variant, future in self._futures.items()]

    def _report(self, variant: Variant, future: Future[Build]) -> TrialReport:
        if error := future.exception():
            cause = error.cause if isinstance(error, BuildError) else str(error)
            return TrialReport(mode=variant.mode, num_warps=variant[1], sub_group_size=variant[2], error=cause)
        build, on_gpu = future.result(), self.target.kind != "cpu"
        return TrialReport(
            mode=variant.mode if on_gpu else "default",
            num_warps=build.num_warps,
            sub_group_size=build.sub_group_size,
            grf=build.registers if on_gpu else None,
            spill_bytes=build.spill_bytes if on_gpu else None,
            occupancy=build.occupancy if on_gpu else None,
            local_memory_bytes=build.program.local_memory_bytes,
            build_seconds=build.build_seconds,
            time_ms=self.times_ms.get(variant),
        )

    def _begin(self, variant: Variant, *, beside: bool) -> Future[Build]:
        with self._lock:
            if known := self._futures.get(variant):
                return known
            future: Future[Build] = Future()
            future.set_running_or_notify_cancel()
            self._futures[variant] = future
        if beside:
            threading.Thread(target=self._build, args=(variant, future), daemon=True).start()
        else:
            self._build(variant, future)
        return future

    def _build(self, variant: Variant, future: Future[Build]) -> None:
        try:
            self._artifacts[variant] = self._toolchain.build(self.source, self.target, variant, self._count)
        except BaseException as error:  # whoever asks for the result gets it
            future.set_exception(error)
        else:
            future.set_result(self._artifacts[variant].build)

    def _count(self) -> None:
        with self._lock:
            self.builds += 1
        self._on_miss()
