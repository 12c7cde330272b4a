"""Leaves out, or steps between, the passes inside one of Intel's stages. A stage has no options for that."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from triton._C import libtriton
from triton._C.libtriton import ir

from xpu_core._model.locks import ProcessLock
from xpu_core._triton.ir.parser import parse
from xpu_core._triton.ir.repairs import masks
from xpu_core._triton.replacing import replaced

_lock = ProcessLock()


def sound_passes_only(module: Any) -> contextlib.AbstractContextManager[None]:
    """For the stage that optimises Triton IR.

    Triton 3.7 stacks a descriptor's matrices into one tall one, so that a ragged block reads the next matrix for
    padding: intel-xpu-backend-for-triton#7165 and #7471. `leading_axes` gives the same 2D loads without that fault.
    """
    run_passes(module, [libtriton.passes.common.add_inliner])
    inlined = parse(str(module))
    is_sound = {
        "add_fuse_reshape": False,
        "add_remove_masks": masks.has_plain_masks(inlined),
        "add_fold_true_cmpi": masks.has_sound_ranges(inlined),
    }
    left_out = {name: lambda add, manager: None for name in is_sound if not is_sound[name]}
    return _steered(libtriton.intel.passes.ttir if hasattr(libtriton, "intel") else None, **left_out)


def without_fast_math_folds() -> contextlib.AbstractContextManager[None]:
    """Triton 3.3 marks every operation as fast while it is still MLIR, which then drops a narrowing cast's rounding.

    The marks do not reach LLVM, so nothing else is lost. Later versions mark the LLVM module, and only for contraction.
    """
    return _steered(
        libtriton.intel, set_fast_math=lambda mark, module, *rest: isinstance(module, ir.module) or mark(module, *rest)
    )


@contextlib.contextmanager
def before_leaving_mlir(edit: Callable[[Any], Any]) -> Iterator[None]:
    """For the stage that makes LLVM IR. `edit` gets the module in MLIR's LLVM dialect, and gives the one to go on with.

    Debug information is added after that, since Triton 3.3 crashes when it prints some.
    """
    deferred: list[Callable[[Any], None]] = []

    def defer(add: Callable[[Any], None], manager: Any) -> None:
        deferred.append(add)

    def to_module(translate: Callable[[Any, Any], Any], module: Any, context: Any) -> Any:
        run_passes(module := edit(module), deferred)
        return translate(module, context)

    with (
        _steered(libtriton.passes.llvmir, add_di_scope=defer, add_di_local_variable=defer),
        _steered(libtriton.llvm, to_module=to_module),
    ):
        yield


def after_laying_out_products(edit: Callable[[Any], Any], stage: Callable[[], Any]) -> Any:
    """Run the stage that gives layouts, and `edit` its module straight after the pass that gives products theirs."""
    deferred: list[Callable[[Any], None]] = []
    is_past = False

    def add_or_defer(name: str, add: Callable[..., None], manager: Any, *arguments: Any) -> None:
        nonlocal is_past
        if is_past:
            deferred.append(lambda later: add(later, *arguments))
        else:
            add(manager, *arguments)
            is_past = name == "add_accelerate_matmul"

    with contextlib.ExitStack() as undo:
        for owner in filter(
            inspect.ismodule, [*vars(libtriton.passes).values(), *vars(libtriton.intel.passes).values()]
        ):
            steps = {name: functools.partial(add_or_defer, name) for name in dir(owner) if name.startswith("add_")}
            undo.enter_context(_steered(owner, **steps))
        module = stage()
    if deferred:
        run_passes(module := edit(module), deferred)
    return module


@contextlib.contextmanager
def _steered(owner: Any, **steps: Callable[..., Any]) -> Iterator[None]:
    """In this thread, each named function that `owner` has calls its step instead, with itself as first argument."""
    thread = threading.get_ident()

    def call(step: Callable[..., Any], stock: Callable[..., Any], *arguments: Any) -> Any:
        return step(stock, *arguments) if threading.get_ident() == thread else stock(*arguments)

    with _lock(), contextlib.ExitStack() as undo:
        for name in steps.keys() & dir(owner):
            undo.enter_context(replaced(owner, name, functools.partial(call, steps[name], getattr(owner, name))))
        yield


def run_passes(module: Any, passes: Iterable[Callable[[Any], None]]) -> None:
    manager = ir.pass_manager(module.context)
    for add in passes:
        add(manager)
    manager.run(module, *["xpu-core"] * ("str" in manager.run.__doc__))  # later versions want a name for the run
