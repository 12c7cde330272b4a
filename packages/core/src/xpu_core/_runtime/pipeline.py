"""One kernel from source to launcher: choose its variant for each target, load it, tell the observers."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from xpu_core._backends.protocol import Artifact, Backend, Services
from xpu_core._config.model import Config
from xpu_core._model.errors import ConfigError
from xpu_core._model.targets import Target
from xpu_core._model.types import Device
from xpu_core._model.variants import Variant
from xpu_core._report.model import KernelReport
from xpu_core._runtime.progress import Activity, Display
from xpu_core._runtime.record import make_record
from xpu_core._select.selection import Decision, NeedsLaunchError, Selector
from xpu_core._select.trials import Trials

if TYPE_CHECKING:
    from xpu_core._triton.source import Source


def refuse_timing_without_hardware(policy: str, device: Device, targets: Sequence[Target], config: Config) -> None:
    absent = [target.name for target in targets if target != device.target]
    if device.simulated or absent or config.build_only:
        what = f"{absent[0]} is not here" if absent else "nothing runs on a simulated device or with build_only"
        raise ConfigError(f"The {policy} policy times kernels on the real target, but {what}. Use the fit policy")


class Pipeline:
    """One specialisation on one device. The backend's first target decides what runs."""

    def __init__(
        self,
        source: Source,
        device: Device,
        *,
        backend: Backend[Any],
        selector: Selector,
        services: Services,
        display: Display,
        on_ready: Callable[[KernelReport], None],
    ) -> None:
        self._source, self._device, self._backend, self._selector = source, device, backend, selector
        self._config, self._on_ready = services.config, on_ready
        self._activity = Activity(source.kernel.name, display)
        entry = self._config.for_kernel(source.kernel.name)
        self.trials = [
            Trials(
                backend,
                source,
                target,
                entry,
                workers=services.workers,
                activity=self._activity,
                on_miss=functools.partial(self._building, target),
            )
            for target in backend.targets(device)
        ]
        self._lock = threading.RLock()
        self._kernel: Any = None
        self._decisions: dict[Trials, Decision] = {}
        self._is_loaded = self._is_announced = False
        #: Set by work ahead of `compile`, which then raises that work's failures and does not repeat the builds.
        self._keeps_failures = False
        self._device_builds = 0
        self._note = ""
        self._ops: Sequence[str] = ()

    def compile(self, note: str, ops: Sequence[str]) -> Any:
        """The `CompiledKernel`. The first call that succeeds tells the observers."""
        with self._lock:
            if self._kernel is None and not self._keeps_failures:
                self._forget_failures()
            self._keeps_failures = False
            if not self._is_announced:
                self._note, self._ops = note, ops
            self._make_kernel()
            self._announce()
            return self._kernel

    def prepare(self) -> None:
        """Build and load ahead of `compile`, which reports the kernel or raises the error. Any thread may call this."""
        with self._lock, contextlib.suppress(Exception):
            self._keeps_failures = True
            self._make_kernel()

    def variant(self) -> Variant:
        """The variant that runs, with nothing loaded. It is the kernel as written while a timed policy waits."""
        with self._lock, self._activity:
            self._keeps_failures, trials = True, self.trials[0]
            try:
                return self._decide(trials).variant
            except NeedsLaunchError:
                return trials.variant(trials.grf_mode)

    @property
    def is_decided(self) -> bool:
        return self.trials[0] in self._decisions

    def _make_kernel(self) -> None:
        if self._kernel is not None:
            return
        kernel = self._backend.new_kernel(self._source, self._device)
        name, policy = self._selector.policy_for(self._source.kernel.name, self._source.kernel.origin)
        if policy.timed:
            refuse_timing_without_hardware(name, self._device, [each.target for each in self.trials], self._config)
        try:
            self._load(kernel)
        except NeedsLaunchError:
            self._wait_for_launch(kernel)
        self._kernel = kernel

    def _forget_failures(self) -> None:
        self._decisions.clear()
        for trials in self.trials:
            trials.forget_failures()

    def _decide(self, trials: Trials) -> Decision:
        if trials not in self._decisions:
            self._decisions[trials] = self._selector.decide(trials)
        return self._decisions[trials]

    def _load(self, kernel: Any) -> None:
        with self._activity:
            decisions = [self._decide(trials) for trials in self.trials]
            chosen = self.trials[0].artifact(decisions[0].variant)
            self._backend.load(kernel, self._source, chosen, self._device, self._count_device_build)
        self._is_loaded = True

    def _announce(self) -> None:
        if self._is_announced or not self._is_loaded:
            return
        for trials in self.trials:
            device_builds = self._device_builds if trials is self.trials[0] else 0
            ops = self._ops if self._config.profile else None
            self._on_ready(make_record(trials, self._decisions[trials], device_builds, self._note, ops))
        self._is_announced = True

    def _wait_for_launch(self, kernel: Any) -> None:
        """Stand in for `kernel.run` until a launch brings arguments on which to time the candidates."""
        trials = self.trials[0]

        def run(*args: Any) -> None:
            with self._lock:
                if kernel.run is run:
                    if not all(args[:3]):
                        return  # an empty grid
                    trials.timer = functools.partial(self._time, args)
                    try:
                        self._forget_failures()
                        self._load(kernel)
                        self._announce()
                    finally:
                        trials.timer = None
            kernel.run(*args)

        own = trials.variant(trials.grf_mode)
        self._backend.describe_unbuilt(kernel, self._source, trials.target, own)
        kernel.run = run

    def _time(self, args: tuple[Any, ...], artifacts: Sequence[Artifact]) -> list[list[float]] | str:
        from xpu_core._select.timing import time_launches

        flat: list[Any] = []
        self._source.signature.make_run(lambda *values: flat.extend(values), hooks=False)(*args)
        grid_and_stream, values = flat[:4], flat[4:]
        with self._backend.launchers(self._source, artifacts, self._device) as launchers:
            launches = [functools.partial(launcher, *grid_and_stream) for launcher in launchers]
            is_pointer = [param.type == "ptr" for param in artifacts[0].build.program.params if not param.hidden]
            return time_launches(launches, values, is_pointer, self._device, self._backend)

    def _building(self, target: Target) -> None:
        self._activity.what = f"{self._source.kernel.name} for {target.name}"

    def _count_device_build(self) -> None:
        self._device_builds += 1
        self._building(self._device.target)
