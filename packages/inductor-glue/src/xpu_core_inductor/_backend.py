"""The two ways in from Dynamo: `backend="xpu_core"`, and plain `torch.compile` while a runtime is active."""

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

_DEVICE_SETTINGS = {"cpu": "cpu", "xpu": "gpu"}


def backend(
    graph: torch.fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compile with Inductor, and run its Triton kernels through xpu-core.

    `options` may mix Inductor's options and xpu-core's settings. If no runtime is active, one is activated only while
    the graph compiles.
    """
    settings, inductor_options = _split(options or {})
    inductor_options = inductor.checked(mode, inductor_options)
    device_type, outer = _device_type(graph, inputs), xpu_core.active()
    if device_type not in _DEVICE_SETTINGS:
        remedy = "Move them to xpu or cpu, or use the default backend"
        if device_type == "meta":
            remedy = 'For a report without running, give the model to_empty(device="cpu") and set build_only=True'
        raise ArgumentError(f"The xpu_core backend cannot compile for tensors on {device_type}. {remedy}")
    asked = str(settings.get("device", "auto")).strip().lower()
    if asked == "cpu" and device_type == "xpu":
        raise ArgumentError('The tensors are on xpu, but the options say device="cpu". Move them, or drop the option')
    if asked == "auto" and (settings or outer is None or outer.device.torch_type != device_type):
        settings["device"] = _DEVICE_SETTINGS[device_type]
    return _compile(graph, inputs, settings, inductor_options)


def compile_plain(
    graph: torch.fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any], stock: Callable[[], Any]
) -> Any:
    """Compile for plain `torch.compile`. A graph for another device, or one that we cannot launch, goes to `stock`."""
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
        # Raises a clear error if something such as Triton is missing, before the import below fails on it.
        xpu_core.activate(**settings).close()
    from xpu_core_inductor._graph import Graph

    with dynamo.keeping_scalar_updates(graph):
        compiled = Graph(graph, inputs, settings, options)
    _guard_settings(compiled.key)
    return compiled.__call__


def _guard_settings(*other_keys: str) -> None:
    """Make Dynamo recompile the graph unless the active runtime's `cache_key` is the present one or in `other_keys`."""

    def key(runtime: Runtime | None) -> str | None:
        return runtime.cache_key if runtime else None

    good = {key(xpu_core.active()), *other_keys}
    dynamo.guard_graph(lambda: key(xpu_core.active()) in good)


def _split(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split options into our settings and Inductor's. A shared name is Inductor's, and a mapping may be a plugin's."""
    theirs = inductor.current()
    settings = {name: value for name, value in options.items() if str(name).replace("-", "_") not in theirs}
    for name, value in settings.items():
        if name not in Config.model_fields and not isinstance(value, Mapping):
            close = difflib.get_close_matches(str(name), [*Config.model_fields, *theirs], n=1)
            hint = f"Did you mean {close[0]}?" if close else "See xpu_core.Config and torch._inductor.list_options()."
            raise ConfigError(f"Neither xpu-core nor Inductor has an option {name}. {hint}")
    return settings, {name: value for name, value in options.items() if name not in settings}


def _device_type(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> str:
    """The graph's device type. Any other type wins over `cpu`, since GPU graphs often have a few CPU scalars."""
    traced = [node.meta.get("example_value") for node in _nodes(graph)]
    types = {value.device.type for value in tree_leaves([inputs, traced]) if isinstance(value, torch.Tensor)}
    if not any(isinstance(value, torch.Tensor) and value.is_meta for value in inputs):
        types.discard("meta")
    return min(types - set(_DEVICE_SETTINGS) or types - {"cpu"} or {"cpu"})


def _nodes(graph: torch.fx.GraphModule) -> list[torch.fx.Node]:
    modules = [module for module in graph.modules() if isinstance(module, torch.fx.GraphModule)]
    return [node for module in modules for node in module.graph.nodes]


dynamo.let_threads_register("xpu_core", backend)
