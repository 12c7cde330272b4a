"""The object that `activate()` returns."""

from __future__ import annotations

import contextlib
import functools
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from xpu_core._build.keys import code_of, key_of
from xpu_core._config.model import Config
from xpu_core._config.sources import merge_settings
from xpu_core._model import activations
from xpu_core._model.errors import ArgumentError, BuildError, CheckError, LimitError, printable
from xpu_core._model.locks import cached_property
from xpu_core._model.targets import Target
from xpu_core._model.types import Builder, Device, Rewriter
from xpu_core._plugins.hookspecs import Policy
from xpu_core._report.autotune import AutotuneReport, merge_winners
from xpu_core._report.journal import Journal
from xpu_core._report.model import CheckFinding, KernelReport, MemoryReport, Report, merge_kernels
from xpu_core._runtime.ahead import BuildsAhead
from xpu_core._runtime.devices import open_backend
from xpu_core._runtime.imports import when_imported
from xpu_core._runtime.logging import debug_logging
from xpu_core._runtime.pipeline import Pipeline, refuse_timing_without_hardware
from xpu_core._runtime.plugins import require_plugins, start_services
from xpu_core._runtime.progress import Display, SlowBuilds
from xpu_core._select.selection import Selector
from xpu_core._triton.compatibility import UnknownTritonError
from xpu_core._triton.installation import triton_code

#: Settings that cannot change a kernel.
_NOT_IN_KEYS = {"autotune", "build_timeout_s", "cache_dir", "cache_max_bytes", "debug", "device", "retune", "workers"}

Aliases = Sequence[Sequence[str]]


class Runtime:
    """A config, its plugins and a device, in charge of Triton until `close()`. Get one from `activate()`."""

    config: Config
    #: True if `ensure_active` activated it, as a fused op does, and not the program itself.
    implicit = False

    def __init__(self, settings: Mapping[str, Any], plugins: tuple[object, ...], outer: Runtime | None) -> None:
        self._outer = outer
        self._settings: Mapping[str, Any] = merge_settings(outer._settings, settings) if outer else settings
        self._extra_plugins: tuple[object, ...] = (*outer._extra_plugins, *plugins) if outer else plugins
        self._services = start_services(self._settings, self._extra_plugins, self.note, self._note_checks)
        self.config = self._services.config
        require_plugins(self._services.plugins, self.config)
        self._backend = open_backend(self._services)
        self._selector = Selector(self._services, self._backend.key)
        self._pipelines: dict[object, Pipeline] = {}
        self._ahead = BuildsAhead(self.config.workers)
        self._records: list[KernelReport] = []
        self._winners: list[AutotuneReport] = []
        self._notes: dict[str, None] = {}
        self._checked: dict[str, None] = {}
        #: How many times each check finding occurred.
        self._findings: Counter[CheckFinding] = Counter()
        #: By card and its size: the peak so far, and the last that the journal was told.
        self._memory: dict[tuple[str, int], tuple[MemoryReport, int]] = {}
        self._undo = contextlib.ExitStack()
        self._journal: Journal | None = None
        #: The modules that plugins patch on import. A child process activates when it imports one.
        self._awaited: list[str] = []
        #: Shows the builds in progress. The command line replaces it with a spinner.
        self._progress: Display = outer._progress if outer else SlowBuilds(patient=True)

    @property
    def device(self) -> Device:
        """Where kernels run. Of several GPUs, it is the one that PyTorch has made current."""
        return self._backend.devices[self._backend.current_index()]

    @property
    def target(self) -> Target | None:
        """The GPU for which the running variants are chosen, or None on the CPU device with no target."""
        target = self._targets()[0]
        return target if target.is_gpu else None

    @cached_property
    def cache_key(self) -> str:
        """For a plugin's own cache. It changes with the device, the target, the settings, Triton and all plugins' code.

        Objects that were passed to `activate()` do not count.
        """
        plugins, settings = self._services.plugins, self.config.model_dump(mode="json", exclude=_NOT_IN_KEYS)
        code = (code_of("xpu_core"), triton_code(), plugins.key_of(plugins.versions, self.config))
        return key_of(code, self.device.driver, self.device.target, self.target, settings)

    def policy_for(self, kernel_name: str, origin: str = "user") -> Policy:
        """The policy that the config gives a kernel."""
        return self._selector.policy_for(kernel_name, origin)[1]

    def report(self) -> Report:
        """The decisions so far, those of activations inside this one included."""
        target = self.target
        return Report(
            device=self.device.kind,
            target=target.name if target else None,
            kernels=merge_kernels(self._records),
            autotuned=merge_winners(self._winners),
            notes=(*self._notes, *filter(None, [self._services.cache.problem])),
            checks=self.config.check,
            checked=tuple(self._checked),
            check_findings=tuple(self._findings),
            memory=tuple(record for record, _ in list(self._memory.values())),
        )

    def note(self, text: str) -> None:
        """Add a sentence to the report's `notes`."""
        text = printable(text)
        for runtime in self._and_outer():
            if runtime._journal and text not in runtime._notes:
                runtime._journal.add(notes=(text,))
            runtime._notes[text] = None

    def record_memory(self, card: str, total_bytes: int, peak_bytes: int, out_of_memory: bool = False) -> None:
        """For a plugin that emulates a card: put a peak into the report's `memory`, which keeps the highest."""
        for runtime in self._and_outer():
            last, told_bytes = runtime._memory.get((card, total_bytes), (None, -1))
            record = MemoryReport(
                card=card,
                total_bytes=total_bytes,
                peak_bytes=max(peak_bytes, last.peak_bytes if last else 0),
                out_of_memory=out_of_memory or bool(last and last.out_of_memory),
            )
            # The journal gets the exact peak at the end. These steps of 1% are for a process that is killed.
            if runtime._journal and (out_of_memory or record.peak_bytes > told_bytes * 1.01):
                runtime._journal.add(memory=(record,))
                told_bytes = record.peak_bytes
            runtime._memory[card, total_bytes] = record, told_bytes

    def when_imported(self, module: str, patch: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        """For a plugin: enter `patch()` when a module is imported, or now if it has been, and exit it at `close()`."""
        self._awaited.append(module)
        self._undo.enter_context(when_imported(module, lambda: self._undo.enter_context(patch())))

    def compile(
        self,
        src: Any,
        options: Mapping[str, Any] | None = None,
        *,
        origin: str = "user",
        note: str = "",
        ops: Sequence[str] = (),
        warps_pinned: str | None = None,
        aliases: Aliases | None = None,
    ) -> Any:
        """What `triton.compile` does while active: choose, build and load, and return a `CompiledKernel`.

        `src` is an `ASTSource` or the path of an IR file. `origin` picks the default policy, and `note` goes into the
        report, as do the model's `ops` with a profile. `warps_pinned` is a reason why no policy may change its warps.

        `aliases` is for a compiler that wrote the kernel: the groups of parameters that get one and the same pointer.
        It promises that no others overlap, and that no store writes an address twice. Barriers then keep the kernel's
        accesses in order.
        """
        bypass = self._backend.bypass
        reason = bypass and bypass.reason_for_all()
        if not bypass or not reason:
            try:
                with self._compiling():
                    return self._pipeline(src, options, origin, warps_pinned, aliases).compile(note, ops)
            except UnknownTritonError as error:
                if not bypass:
                    raise
                reason = str(error)[0].lower() + str(error)[1:]
        return self._announced(*bypass.compile(src, None, options or {}, self.device.target, origin, reason))

    def prebuild(self, kernel: Any, /, *args: Any, **kwargs: Any) -> None:
        """Start building what `kernel[grid](*args, **kwargs)` would launch, and return at once.

        Nothing is reported, and no error of the build is raised, until that launch comes.
        """
        from xpu_core._triton.calls import CallReader, plain_function

        if plain_function(kernel) is None:
            raise ArgumentError(f"prebuild() takes a @triton.jit function, not {type(kernel).__name__}")
        call = CallReader(kernel).read(args, kwargs | {"grid": (1,)})
        if pipeline := self._pipeline_ahead(call.src, call.options):
            self._ahead.start(pipeline)

    def builder(
        self,
        src: Any,
        options: Mapping[str, Any] | None = None,
        *,
        origin: str = "user",
        warps_pinned: str | None = None,
        aliases: Aliases | None = None,
    ) -> Builder:
        """The `build` argument that a policy would get for this kernel. It loads nothing and reports nothing."""
        return self._pipeline(src, options, origin, warps_pinned, aliases).trials[0]

    def close(self) -> None:
        """Put Triton back as it was. Kernels that a caller still holds keep working."""
        with activations.lock():
            stack = activations.stack
            for at, own in enumerate(stack):
                for inner in stack[at:] if own.runtime is self and not own.is_closed else ():
                    inner.is_closed |= inner.serves(own.thread)  # those that were activated inside it close too
            while stack and stack[-1].is_closed:
                try:
                    stack[-1].runtime._detach()
                finally:
                    stack.pop()

    def __enter__(self) -> Runtime:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        target = self.target
        return f"<xpu_core.Runtime on {self.device.description}, target {target.name if target else None}>"

    def _attach(self) -> None:
        plugins, name = self._services.plugins, self.config.policy or ""
        if name in plugins.policies and plugins.policies[name].timed:
            refuse_timing_without_hardware(name, self.device, self._targets(), self.config)
        if self.config.debug:
            self._undo.enter_context(debug_logging())
        self._undo.enter_context(self._backend.attach(self._compile_for))
        self._undo.enter_context(self._autotuning())
        plugins.activate(self, self._undo)

    def _autotuning(self) -> contextlib.AbstractContextManager[None]:
        from xpu_core._runtime.autotuning import Autotuning, Host  # it imports Triton

        host = Host(
            services=self._services,
            tuning=self._selector.tuning,
            current_device=lambda: self.device,
            cache_key=lambda: (self.cache_key, self._backend.key),
            pipeline_ahead=self._pipeline_ahead,
            compiling=self._compiling,
            announce=self._announce_winner,
        )
        return Autotuning(host).attached()

    def _detach(self) -> None:
        self._ahead.close()
        self._pipelines.clear()
        self._undo.close()

    def _targets(self) -> list[Target]:
        return self._backend.targets(self.device)

    def _gpu_names(self) -> list[str]:
        """The names of the GPU targets, which are those that get spill figures."""
        return [target.name for target in self._targets() if target.is_gpu]

    def _compile_for(self, src: Any, target: Any, options: Mapping[str, Any] | None) -> Any:
        """Our `triton.compile`. A call that only Triton can serve, such as one for another GPU, is left to it."""
        bypass = self._backend.bypass
        if bypass and (reason := bypass.reason_for(target, options or {})):
            return self._announced(*bypass.compile(src, target, options or {}, self.device.target, "user", reason))
        return self.compile(src, options)

    def _pipeline_ahead(self, src: Any, options: Mapping[str, Any]) -> Pipeline | None:
        """The one that `triton.compile` will take up later. None if Triton is to compile, or to be watched doing so."""
        bypass = self._backend.bypass
        if bypass and (bypass.reason_for_all() or bypass.reason_for(None, options)):
            return None
        pipeline = self._pipeline(src, options, "user", None, None)
        return pipeline if pipeline in list(self._pipelines.values()) else None

    def _announced(self, kernel: Any, record: KernelReport) -> Any:
        self._announce(record)
        return kernel

    def _pipeline(
        self,
        src: Any,
        options: Mapping[str, Any] | None,
        origin: str,
        warps_pinned: str | None,
        aliases: Aliases | None,
    ) -> Pipeline:
        from xpu_core._triton.debug_hooks import is_observed

        device, source = self.device, self._backend.source(src, options, origin)
        source.warps_pinned = source.warps_pinned or warps_pinned
        source.rewriter = self._rewriter
        if aliases is not None:
            source.set_aliases(aliases)
        pipeline = Pipeline(
            source,
            device,
            backend=self._backend,
            selector=self._selector,
            services=self._services,
            display=self._progress,
            on_ready=self._announce,
        )
        if source.ir_override or is_observed():  # Triton's dumps and hooks expect every call of `compile`
            return pipeline
        # The process id is in the key because a forked child lacks the threads of builds in progress.
        key = (source.key, source.kernel, warps_pinned, source.known_aliasing, device.index, os.getpid())
        return self._pipelines.setdefault(key, pipeline)

    @cached_property
    def _rewriter(self) -> Rewriter | None:
        plugins = self._services.plugins
        if not (owners := plugins.implementing("xpu_rewrite_ir")):
            return None
        settings = self.config.model_dump(mode="json", exclude=_NOT_IN_KEYS)
        apply = functools.partial(plugins.rewrite_ir, config=self.config)
        return Rewriter(apply, key_of(plugins.key_of(owners, self.config), settings))

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[None]:
        """Open the journals, so that a crash is noticed, and convert errors to the types that autotuners skip."""
        from xpu_core._triton.compiled import skippable

        for runtime in self._and_outer():
            if runtime._journal:
                runtime._journal.begin()
        try:
            yield
        except (LimitError, BuildError) as error:
            raise skippable(error).with_traceback(error.__traceback__) from error.__cause__
        except (KeyboardInterrupt, SystemExit):
            self._services.workers._interrupt()
            raise

    def _announce(self, record: KernelReport) -> None:
        for runtime in self._and_outer():
            runtime._records.append(record)
            if runtime._journal:
                runtime._journal.add(kernels=(record,))
        self._services.plugins.kernel_ready(record)

    def _announce_winner(self, record: AutotuneReport) -> None:
        for runtime in self._and_outer():
            runtime._winners.append(record)
            if runtime._journal:
                runtime._journal.add(autotuned=(record,))

    def _note_checks(self, checks: Sequence[str], error: CheckError | None) -> None:
        found = [CheckFinding(**vars(error), message=str(error))] if error else []
        for runtime in self._and_outer():
            unseen = tuple(check for check in checks if check not in runtime._checked)
            new = tuple(finding for finding in found if finding not in runtime._findings)
            if runtime._journal and (unseen or new):
                runtime._journal.add(checked=unseen, check_findings=new)
            runtime._checked.update(dict.fromkeys(unseen))
            runtime._findings.update(found)

    def _and_outer(self) -> list[Runtime]:
        return [self, *(self._outer._and_outer() if self._outer else ())]
