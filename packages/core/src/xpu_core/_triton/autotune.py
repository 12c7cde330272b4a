"""`@triton.autotune` on the CPU device, whose times say nothing about a GPU's."""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources

from xpu_core._triton.replacing import replaced

_stock_run = Autotuner.run
_FITS, _PASSED_OVER = [0.0] * 3, [math.inf] * 3


@contextlib.contextmanager
def without_timing(setting: str | None) -> Iterator[None]:
    """The first config that fits is chosen. With `all`, each is run once before that. With None, Triton times them.

    An autotuner keeps its choices, also on disk, whatever the driver is. So these are kept apart from its own.
    """
    choices: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()

    @functools.wraps(_stock_run)
    def run(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        own = {"cache": choices.setdefault(tuner, {}), "cache_results": False, "do_bench": _run_once}
        if setting == "first":
            own["_bench"] = _until_one_fits(tuner)
        state = vars(tuner)
        saved = {name: state[name] for name in own if name in state}
        state.update(own)
        try:
            return _stock_run(tuner, *args, **kwargs)
        finally:
            for name in own:
                state.pop(name, None)
            state.update(saved)

    with replaced(Autotuner, "run", run if setting else _stock_run):
        yield


def _run_once(launch: Callable[[], None], **options: Any) -> list[float]:
    launch()
    return _FITS


def _until_one_fits(tuner: Any) -> Callable[..., list[float]]:
    fitting: list[object] = []

    def build(*args: Any, config: Any, **kwargs: Any) -> list[float]:
        if not fitting:
            with contextlib.suppress(OutOfResources, CompileTimeAssertionFailure):
                fitting.append(tuner.fn.run(*args, **kwargs | config.all_kwargs() | {"warmup": True}))
                return _FITS
        return _PASSED_OVER

    return build
