"""A kernel's way: choose its variant for each target, build it for the device, load it, tell the observers."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from xpu_core._config.model import Config
from xpu_core._errors import ConfigError
from xpu_core._policies.measure import NeedsLaunchError
from xpu_core._report.model import KernelReport
from xpu_core._report.record import make_record
from xpu_core._selection import Decision, Selector
from xpu_core._targets import Target
from xpu_core._toolchain import Artifact, Toolchain
from xpu_core._trials import Trials
from xpu_core._triton.source import Source
from xpu_core._types import Device


def refuse_measure_without_hardware(device: Device, targets: Sequence[Target], config: Config) -> None:
    absent = [target.name for target in targets if target != device.target]
    if device.simulated or absent or config.build_only:
        what = f"{absent[0]} is not here" if absent else "nothing runs on a simulated device or with build_only"
        raise ConfigError(f"The measure policy times kernels on the real target, but {what}. Use the fit policy")


class Pipeline:
    """One specialisation on one device. `targets[0]` decides what runs, and any others are only reported."""

    def __init__(
        self,
        source: Source,
        device: Device,
        targets: Sequence[Target],
        *,
        toolchain: Toolchain,
        selector: Selector,
        config: Config,
        on_build: Callable[[str], None],
        on_ready: Callable[[KernelReport], None],
    ) -> None:
        self._source, self._device, self._toolchain, self._selector = source, device, toolchain, selector
        self._config, self._on_build, self._on_ready = config, on_build, on_ready
        entry = config.for_kernel(source.kernel.name)
        self.trials = [
            Trials(toolchain, source, target, entry, functools.partial(self._building, target)) for target in targets
        ]
        self._lock = threading.RLock()
        self._kernel: Any = None
        self._device_builds = 0
        self._note = ""

    def compile(self, note: str) -> Any:
        """The `CompiledKernel`, made on the first call."""
        with self._lock:
            if self._kernel is None:
                self._note = note
                kernel = self._toolchain.new_kernel(self._source, self._device)
                if self._selector.policy_for(self._source.kernel) == "measure":
                    refuse_measure_without_hardware(self._device, [t.target for t in self.trials], self._config)
                try:
                    self._complete(kernel)
                except NeedsLaunchError:
                    self._wait_for_launch(kernel)
                self._kernel = kernel
            return self._kernel

    def _complete(self, kernel: Any) -> None:
        for trials in self.trials:
            trials.forget_failures()
        decisions = [self._selector.decide(trials) for trials in self.trials]
        tuned = self.trials[0].artifact(decisions[0].variant)
        toolchain, source, running = self._toolchain, self._source, tuned
        toolchain.show_to_observers(kernel, source, tuned)
        if not self._config.build_only:
            running = toolchain.for_device(source, tuned, self._device, self._count_device_build)
        toolchain.describe(kernel, running, tuned)
        if self._config.build_only:
            kernel.run = source.signature.make_run(lambda *args: None)
        else:
            toolchain.tell_of_load(kernel, "kernel_load_start_hook")
            kernel.run = toolchain.load(source, running, self._device)
            toolchain.tell_of_load(kernel, "kernel_load_end_hook")
        self._announce(decisions)

    def _announce(self, decisions: Sequence[Decision]) -> None:
        for trials, decision in zip(self.trials, decisions, strict=True):
            device_builds = self._device_builds if trials is self.trials[0] else 0
            self._on_ready(make_record(trials, decision, device_builds, self._note))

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
                        self._complete(kernel)
                    finally:
                        trials.timer = None
            kernel.run(*args)

        own = trials.variant(self._config.for_kernel(self._source.kernel.name).grf_mode or self._source.kernel.grf_mode)
        self._toolchain.describe_unbuilt(kernel, trials.lowered(own), trials.target)
        kernel.run = run

    def _time(self, args: tuple[Any, ...], artifacts: Sequence[Artifact]) -> list[list[float]] | str:
        from xpu_core._timing import time_launches

        flat: list[Any] = []
        self._source.signature.make_run(lambda *values: flat.extend(values), hooks=False)(*args)
        grid_and_stream, values = flat[:4], flat[4:]
        with self._toolchain.launchers(self._source, artifacts, self._device) as launchers:
            launches = [functools.partial(launcher, *grid_and_stream) for launcher in launchers]
            is_pointer = [param.type == "ptr" for param in artifacts[0].build.program.params if not param.hidden]
            return time_launches(launches, values, is_pointer, self._device)

    def _building(self, target: Target) -> None:
        self._on_build(f"{self._source.kernel.name} for {target.name}")

    def _count_device_build(self) -> None:
        self._device_builds += 1
        self._building(self._device.target)
