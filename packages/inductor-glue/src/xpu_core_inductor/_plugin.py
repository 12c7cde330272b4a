"""The hook that routes plain `torch.compile` to us while a runtime is active. It imports no part of PyTorch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from xpu_core import Runtime, SelfTest, hookimpl
from xpu_core_inductor._inductor import dynamo, patches


@hookimpl
def xpu_activate(runtime: Runtime) -> contextlib.AbstractContextManager[None] | None:
    return None if runtime.device.torch_type == "cuda" else _routing(runtime)


@hookimpl
def xpu_self_tests() -> dict[str, SelfTest]:
    from xpu_core_inductor._self_test import COMPILED_GRAPH

    return {"compiled graph": COMPILED_GRAPH}


@contextlib.contextmanager
def _routing(runtime: Runtime) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if runtime.device.kind == "cpu":
            undo.enter_context(patches.triton_on_cpu())
        # If only a fused op activated us, the program's existing graphs stay in use.
        if not runtime.implicit:
            dynamo.suspend_stock_graphs(patches.is_routing)
        runtime.when_imported("torch", lambda: patches.routing(_compile_plain))
        yield


def _compile_plain(*args: Any) -> Any:
    from xpu_core_inductor._backend import compile_plain

    return compile_plain(*args)
