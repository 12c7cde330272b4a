"""One graph from Dynamo: its forward pass, compiled at once, and its backward pass, compiled when first needed."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

import xpu_core
from xpu_core import Runtime
from xpu_core_inductor._builds import Builds
from xpu_core_inductor._dry_run import dry_run
from xpu_core_inductor._inductor import options, patches
from xpu_core_inductor._inductor.probe import require
from xpu_core_inductor._replay import Replayed


class Graph:
    """A compiled graph. If it has `settings`, it gets its own activation, nested in the caller's."""

    def __init__(
        self,
        module: torch.fx.GraphModule,
        inputs: Sequence[Any],
        settings: Mapping[str, Any],
        inductor_options: Mapping[str, Any],
    ) -> None:
        self._settings, self._outer = settings, xpu_core.active()
        self._moving = threading.Lock()
        self._asks_for_replay = options.asks_for_replay(inductor_options)
        self._replayed: Replayed | None = None
        compile_fx = require("torch._inductor.compile_fx:compile_fx", "inner_compile", "config_patches")
        with self._activation() as runtime:
            self._builds, self.key = Builds(runtime), runtime.cache_key
            # A hit in this cache would skip `_compile_pass`, which installs the dry run or the replay.
            caching = {"enable_autograd_cache": False} if runtime.config.build_only or self._asks_for_replay else {}
            with self._compiling(), self._builds.attempt(), require("torch._functorch.config:patch")(caching):
                patch = options.for_runtime(runtime, inductor_options)
                self._run: Callable[..., Any] = compile_fx(
                    module, inputs, inner_compile=self._compile_pass, config_patches=patch
                )

    def __call__(self, *args: Any) -> Any:
        if xpu_core.active() is not self._outer:
            self._move()
        return self._run(*args)

    def _move(self) -> None:
        """Load the kernels on the current runtime: the graph is being reused by a later one with the same settings."""
        with self._moving:
            if (outer := xpu_core.active()) is not self._outer:
                with self._activation() as runtime:
                    self._builds.move_to(runtime)
                if self._replayed:
                    self._replayed.forget()
                self._outer = outer

    def _activation(self) -> contextlib.AbstractContextManager[Runtime]:
        outer = xpu_core.active()
        return xpu_core.activate(**self._settings) if self._settings or not outer else contextlib.nullcontext(outer)

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[None]:
        runtime = self._builds.runtime
        # By the time of the backward pass the runtime may have closed. It still builds, but Triton needs a driver.
        with (
            contextlib.nullcontext() if xpu_core.active() is runtime else xpu_core.activate(runtime.config),
            patches.compiling(self._builds, runtime, self.key),
        ):
            yield

    def _compile_pass(self, module: torch.fx.GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        """Inductor's `inner_compile`, called once for the forward graph and once for the backward."""
        stand_in = dry_run(module) if self._builds.runtime.config.build_only else None
        with self._compiling():
            compiled = self._compile_to_fit(module, inputs, kwargs)
        if stand_in:
            compiled.current_callable = stand_in
        elif self._asks_for_replay and kwargs.get("is_inference") and hasattr(compiled, "mutated_input_idxs"):
            compiled.current_callable = self._replayed = Replayed(
                compiled.current_callable,
                self._builds.runtime.device.torch_type,
                self._activation,
                fixed=kwargs.get("static_input_idxs", ()),
                mutated=compiled.mutated_input_idxs,
            )
        return compiled

    def _compile_to_fit(self, module: torch.fx.GraphModule, inputs: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Compile, and retry with less fusion while some kernel spills at every block size."""
        compile_inner, builds = require("torch._inductor.compile_fx:compile_fx_inner"), self._builds
        for level in ({}, *options.LESS_FUSION) if builds.runtime.target else ():
            try:
                with (
                    builds.attempt(may_give_up=True, less_fused=bool(level)),
                    require("torch._inductor.config:patch")(options.known(level)),
                ):
                    return compile_inner(_copy(module), inputs, **kwargs)
            except Exception:  # Inductor wraps whatever is raised inside it
                if not builds.gave_up:
                    raise
        with builds.attempt():  # there are no spills to avoid, or fusing less does not avoid them
            return compile_inner(module, inputs, **kwargs)


def _copy(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """A copy that Inductor may rewrite. Constants and metadata are shared with the original."""
    clone = copy.copy(module)
    clone.graph = copy.deepcopy(module.graph)
    clone.meta = dict(module.meta)
    for name, child in list(clone.named_children()):
        if isinstance(child, torch.fx.GraphModule):
            setattr(clone, name, _copy(child))
    return clone
