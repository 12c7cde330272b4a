"""Dynamo's internals: guards that tie a graph to our settings, its backend registry, and a workaround."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from xpu_core_inductor._inductor.probe import require

_OURS = "xpu-core's settings are those of the compilation"
_STOCK = "xpu-core is not active"


def guard_graph(holds: Callable[[], bool]) -> None:
    """Let the graph that is being compiled run only while `holds()`."""
    if require("torch._guards:TracingContext").try_get() is None:
        return  # the backend was called directly, not by Dynamo

    def xpu_core_settings(builder: Any, guard: Any) -> None:
        _add(builder.guard_manager, holds, _OURS)

    source = require("torch._dynamo.source:GlobalStateSource")()
    require("torch._dynamo.guards:install_guard")(source.make_guard(xpu_core_settings))


def suspend_stock_graphs(suspended: Callable[[], bool]) -> None:
    """Add a guard to each graph that plain Inductor has already compiled, which fails while `suspended()`."""
    frames = sys.modules.get("torch._dynamo.convert_frame")
    if not hasattr(frames, "input_codes"):
        return
    entries_of = require("torch._dynamo.eval_frame:_debug_get_cache_entry_list")
    for reference in require("torch._dynamo.convert_frame:input_codes").seen:
        for entry in entries_of(code) if (code := reference()) else ():
            manager = entry.guard_manager
            if _is_inductors(entry) and getattr(manager, "root", None) and not hasattr(manager, "_xpu_core_guarded"):
                _add(manager, lambda: not suspended(), _STOCK)


@contextlib.contextmanager
def keeping_scalar_updates(graph: Any) -> Iterator[None]:
    """Work around Dynamo losing an in-place update of a float64 scalar tensor on the CPU.

    Dynamo treats such a tensor as a Python float. When asked to restart with that float specialised, it deletes each
    operation that returns the tensor with the result unused. A float that is already listed in `force_specializations`
    triggers no restart, so it is listed for the length of the compilation.
    """
    listed = require("torch._dynamo.symbolic_convert:TensorifyState.force_specializations")
    results = (node.meta.get("example_value") for node in graph.graph.nodes if node.op != "placeholder")
    items = (getattr(result, "item_memo", None) for result in results)
    names = {str(item.node._expr) for item in items if isinstance(item, require("torch:SymFloat"))} - listed
    listed |= names
    try:
        yield
    finally:
        listed -= names


def let_threads_register(name: str, backend: Callable[..., Any]) -> None:
    """Let several threads register our backend. Each does so after its first import, and Dynamo rejects repeats."""

    class Backends(dict[str, Any]):
        def __contains__(self, key: object) -> bool:
            return key != name and super().__contains__(key)

        def __setitem__(self, key: str, value: Any) -> None:
            super().__setitem__(key, value)
            if key == name:  # registering drops the entry point, which PyTorch 2.7 would go on to load
                registry["_BACKENDS"][name] = SimpleNamespace(load=lambda: backend)

    registry = vars(sys.modules.get("torch._dynamo.backends.registry", sys))
    if "_COMPILER_FNS" in registry:
        vars(backend).setdefault("_tags", ())
        registry["_COMPILER_FNS"] = Backends(registry["_COMPILER_FNS"], **{name: backend})


def _is_inductors(entry: Any) -> bool:
    backend = getattr(entry, "backend", None)  # if Dynamo does not record it, assume Inductor
    return backend is None or getattr(backend, "compiler_name", None) == "inductor"


def _add(manager: Any, holds: Callable[[], bool], text: str) -> None:
    manager._xpu_core_guarded = True
    with contextlib.suppress(TypeError):  # later versions take a third argument, and have no signature to inspect
        manager.root.add_lambda_guard(lambda frame: holds(), [text])
        return
    manager.root.add_lambda_guard(lambda frame: holds(), [text], None)
