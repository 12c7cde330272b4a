"""The two entries from Dynamo: `backend="xpu_core"`, and plain `torch.compile` while a runtime is active."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

import xpu_core
from xpu_core import ArgumentError, Config, ConfigError, Runtime
from xpu_core_inductor._inductor import dynamo
from xpu_core_inductor._inductor import options as inductor

_KINDS = {"cpu": "cpu", "xpu": "gpu"}


def backend(
    graph: torch.fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compile with Inductor, and run its Triton kernels through xpu-core.

    `options` may hold Inductor's options and xpu-core's settings. xpu-core is active only for as long as it takes.
    """
    settings, inductor_options = _split(options or {})
    inductor_options = inductor.checked(mode, inductor_options)
    device_type, outer = _device_type(graph, inputs), xpu_core.active()
    if device_type not in _KINDS:
        remedy = "Move them to xpu or cpu, or use the default backend"
        if device_type == "meta":
            remedy = 'For a report without running, give the model to_empty(device="cpu") and set build_only=True'
        raise ArgumentError(f"The xpu_core backend cannot compile for tensors on {device_type}. {remedy}")
    asked = str(settings.get("device", "auto")).strip().lower()
    if asked == "cpu" and device_type == "xpu":
        raise ArgumentError('The tensors are on xpu, but the options say device="cpu". Move them, or drop the option')
    if asked == "auto" and (settings or outer is None or outer.device.torch_type != device_type):
        settings["device"] = _KINDS[device_type]
    return _compile(graph, inputs, settings, inductor_options)


def compile_plain(
    graph: torch.fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any], stock: Callable[[], Any]
) -> Any:
    """A graph that is not on the runtime's device, or that xpu-core cannot launch, is left to Inductor."""
    runtime = xpu_core.active()
    if runtime is not None and runtime.device.torch_type == _device_type(graph, inputs):
        option = inductor.bypassing_option(options)
        if option is None:
            return _compile(graph, inputs, {}, options)
        runtime.note(f"A graph was left to plain Inductor, as its option {option} launches kernels by itself.")
    _guard_settings()
    return stock()


def _compile(
    graph: torch.fx.GraphModule, inputs: Sequence[Any], settings: Mapping[str, Any], options: Mapping[str, Any]
) -> Callable[..., Any]:
    if _device_type(graph, inputs) == "cpu" and any(str(node.target) == "flex_attention" for node in _nodes(graph)):
        raise ArgumentError(
            "Inductor has no Triton kernel for flex_attention on CPU tensors, so it cannot run on the CPU device. "
            "Use scaled_dot_product_attention, or compile this model with plain Inductor, outside xpu-core"
        )
    if xpu_core.active() is None:
        xpu_core.activate(**settings).close()  # names what is missing, such as Triton, before an import can fail on it
    from xpu_core_inductor._graph import Graph

    with dynamo.keeping_scalar_updates(graph):
        compiled = Graph(graph, inputs, settings, options)
    _guard_settings(compiled.key)
    return compiled.__call__


def _guard_settings(*also_good: str) -> None:
    """Tie the graph to the settings of the active runtime, or to there being none."""

    def key(runtime: Runtime | None) -> str | None:
        return runtime.cache_key if runtime else None

    good = {key(xpu_core.active()), *also_good}
    dynamo.guard_graph(lambda: key(xpu_core.active()) in good)


def _split(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Our settings, and Inductor's options. A name that both have is Inductor's. A table may be a plugin's section."""
    theirs = inductor.current()
    settings = {name: value for name, value in options.items() if str(name).replace("-", "_") not in theirs}
    for name, value in settings.items():
        if name not in Config.model_fields and not isinstance(value, Mapping):
            close = difflib.get_close_matches(str(name), [*Config.model_fields, *theirs], n=1)
            hint = f"Did you mean {close[0]}?" if close else "See xpu_core.Config and torch._inductor.list_options()."
            raise ConfigError(f"Neither xpu-core nor Inductor has an option {name}. {hint}")
    return settings, {name: value for name, value in options.items() if name not in settings}


def _device_type(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> str:
    """Where the work is. Graphs for a GPU often have a few scalars on the CPU."""
    traced = [node.meta.get("example_value") for node in _nodes(graph)]
    types = {value.device.type for value in tree_leaves([inputs, traced]) if isinstance(value, torch.Tensor)}
    if not any(isinstance(value, torch.Tensor) and value.is_meta for value in inputs):
        types.discard("meta")
    return min(types - set(_KINDS) or types - {"cpu"} or {"cpu"})


def _nodes(graph: torch.fx.GraphModule) -> list[torch.fx.Node]:
    modules = [module for module in graph.modules() if isinstance(module, torch.fx.GraphModule)]
    return [node for module in modules for node in module.graph.nodes]


dynamo.let_threads_register("xpu_core", backend)
