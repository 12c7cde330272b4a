"""The object that `activate()` returns."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from xpu_core._activation import deactivate
from xpu_core._cache import Cache
from xpu_core._config.model import Config
from xpu_core._config.sources import merge_settings
from xpu_core._devices import choose_devices, find_target, index_getter
from xpu_core._errors import BuildError, ConfigError, LimitError
from xpu_core._logging import debug_logging
from xpu_core._plugins import load_plugins
from xpu_core._report.model import KernelReport, Report, merge_kernels
from xpu_core._selection import Selector
from xpu_core._targets import Target
from xpu_core._triton.installation import require_intel_triton
from xpu_core._triton.misfit import UnknownTritonError, understood
from xpu_core._types import Builder, Device
from xpu_core._workers.pool import Workers

if TYPE_CHECKING:
    from xpu_core._pipeline import Pipeline
    from xpu_core._toolchain import Toolchain


class Runtime:
    """A config, its plugins and a device, in charge of Triton until `close()`. Get one from `activate()`."""

    config: Config

    def __init__(self, settings: Mapping[str, Any], plugins: tuple[object, ...], outer: Runtime | None) -> None:
        self._outer = outer
        self._settings: Mapping[str, Any] = merge_settings(outer._settings, settings) if outer else settings
        self._extra_plugins: tuple[object, ...] = (*outer._extra_plugins, *plugins) if outer else plugins
        self._plugins, self.config = load_plugins(self._settings, self._extra_plugins)
        self._cache = Cache(self.config.cache_dir, self.config.cache_max_bytes)
        self._workers = Workers(self.config.workers, self.config.build_timeout_s, _cache=self._cache)

        devices = choose_devices(self._plugins.devices(self.config, self._workers), self.config)
        self._devices = {device.index: device for device in devices}
        self._current_index = index_getter(devices)
        present = {device.target.name: device.target for device in devices}
        names = self.config.target.split(",") if self.config.target else []
        self._named = [
            present.get(name) or find_target(name, self._plugins, self.config, self._workers) for name in names
        ]

        self._toolchain = self._make_toolchain()
        self._selector = Selector(self._plugins, self.config, self._cache, self._toolchain.key)
        self._pipelines: dict[object, Pipeline] = {}
        self._records: list[KernelReport] = []
        self._notes: dict[str, None] = {}
        self._undo = contextlib.ExitStack()
        #: Told what is being built, then None. The command line shows it.
        self._progress: Callable[[str | None], None] = outer._progress if outer else lambda what: None

    @property
    def device(self) -> Device:
        """Where kernels run. Of several GPUs, it is the one that PyTorch has made current."""
        return self._devices[self._current_index()]

    @property
    def target(self) -> Target | None:
        """The GPU for which the running variants are chosen, or None on the CPU device with no target."""
        target = self._targets(self.device)[0]
        return None if target.kind == "cpu" else target

    def report(self) -> Report:
        """The decisions so far, those of activations inside this one included."""
        target = self.target
        return Report(
            device=self.device.kind,
            target=target.name if target else None,
            kernels=merge_kernels(self._records),
            notes=(*self._notes, *filter(None, [self._cache.problem])),
        )

    def note(self, text: str) -> None:
        """Add a sentence to the report's `notes`."""
        for runtime in self._and_outer():
            runtime._notes[text] = None

    def compile(
        self,
        src: Any,
        options: Mapping[str, Any] | None = None,
        *,
        origin: str = "user",
        note: str = "",
        warps_pinned: str | None = None,
    ) -> Any:
        """What `triton.compile` does while active: choose, build and load, and return a `CompiledKernel`.

        `src` is an `ASTSource` or the path of an IR file. `origin` picks the default policy, and `note` goes into the
        report. `warps_pinned` is a reason for which no policy may change the kernel's warps.
        """
        from xpu_core._triton import bypass

        on_intel_gpu = self.device.torch_type == "xpu"
        reason = bypass.reason_for_all() if on_intel_gpu else None
        if reason is None:
            try:
                with self._compiling():
                    return self._pipeline(src, options, origin, warps_pinned).compile(note)
            except UnknownTritonError as error:
                if not on_intel_gpu:
                    raise
                reason = str(error)[0].lower() + str(error)[1:]
        return self._leave_to_triton(src, None, options or {}, origin, reason)

    def builder(
        self,
        src: Any,
        options: Mapping[str, Any] | None = None,
        *,
        origin: str = "user",
        warps_pinned: str | None = None,
    ) -> Builder:
        """Trial builds of a kernel, as a policy has them. Nothing is loaded, and nothing reported until `compile`."""
        return self._pipeline(src, options, origin, warps_pinned).trials[0]

    def close(self) -> None:
        """Put Triton back as it was. Kernels that a caller still holds keep working."""
        deactivate(self)

    def __enter__(self) -> Runtime:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        target = self.target
        return f"<xpu_core.Runtime on {self.device.description}, target {target.name if target else None}>"

    def _make_toolchain(self) -> Toolchain:
        parts = (self._plugins, self.config, self._cache, self._workers, self.device)
        if self.device.torch_type == "cuda":
            if self.config.target not in (None, self.device.target.name):
                raise ConfigError(f"device=cuda cannot build for the target {self.config.target}. Use device=cpu")
            from xpu_core._triton.cuda import CudaToolchain

            return CudaToolchain(*parts)
        require_intel_triton()
        with understood():
            from xpu_core._toolchain import Toolchain

        return Toolchain(*parts)

    def _attach(self) -> None:
        from xpu_core._pipeline import refuse_measure_without_hardware

        with understood():
            from xpu_core._triton.patches import Patches

        if self.config.policy == "measure":
            refuse_measure_without_hardware(self.device, self._targets(self.device), self.config)
        if self.config.debug:
            self._undo.enter_context(debug_logging())
        patches = Patches(self)
        self._undo.callback(patches.remove)
        with understood():
            patches.apply()
        self._plugins.activate(self, self._undo)

    def _detach(self) -> None:
        self._pipelines.clear()
        self._undo.close()

    def _targets(self, device: Device) -> list[Target]:
        if device.kind == "cpu":
            return self._named or [device.target]
        return [device.target, *(target for target in self._named if target.name != device.target.name)]

    def _gpu_names(self) -> list[str]:
        """The targets for which there will be spill figures."""
        return [target.name for target in self._targets(self.device) if target.kind != "cpu"]

    def _compile_for(self, src: Any, target: Any, options: Mapping[str, Any] | None) -> Any:
        """`triton.compile`, whose caller may name a target and ask for files that only Triton makes."""
        from xpu_core._triton import bypass

        if self.device.torch_type == "xpu" and (reason := bypass.reason_for(target, options or {})):
            return self._leave_to_triton(
                src, target if bypass.is_foreign(target) else None, options or {}, "user", reason
            )
        return self.compile(src, options)

    def _leave_to_triton(self, src: Any, target: Any, options: Mapping[str, Any], origin: str, reason: str) -> Any:
        from xpu_core._triton import bypass

        kernel = bypass.compile_stock(src, target, options)
        self._announce(bypass.record_of(kernel, self.device.target, origin, reason, here=target is None))
        return kernel

    def _pipeline(self, src: Any, options: Mapping[str, Any] | None, origin: str, warps_pinned: str | None) -> Pipeline:
        from xpu_core._pipeline import Pipeline
        from xpu_core._triton.watchers import is_observed

        device, source = self.device, self._toolchain.source(src, options, origin)
        source.warps_pinned = source.warps_pinned or warps_pinned
        pipeline = Pipeline(
            source,
            device,
            self._targets(device),
            toolchain=self._toolchain,
            selector=self._selector,
            config=self.config,
            on_build=lambda what: self._progress(what),
            on_ready=self._announce,
        )
        if source.editor or is_observed():  # they expect to see every call of `compile`
            return pipeline
        return self._pipelines.setdefault((source.key, source.kernel, warps_pinned, device.index), pipeline)

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[None]:
        from xpu_core._triton.compiled import skippable

        try:
            yield
        except (LimitError, BuildError) as error:
            raise skippable(error).with_traceback(error.__traceback__) from error.__cause__
        except (KeyboardInterrupt, SystemExit):
            self._workers._interrupt()
            raise
        finally:
            self._progress(None)

    def _announce(self, record: KernelReport) -> None:
        for runtime in self._and_outer():
            runtime._records.append(record)
        self._plugins.kernel_ready(record)

    def _and_outer(self) -> list[Runtime]:
        return [self, *(self._outer._and_outer() if self._outer else ())]
