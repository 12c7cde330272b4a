"""The shortest way to launch a kernel that Triton has built."""

import copy
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import triton


class Launcher(NamedTuple):
    """Used as `run(x, y, z, get_stream(device), *fixed, *values)`."""

    run: Callable[..., None]
    fixed: tuple[object, ...]
    get_stream: Callable[[int], int]


def launcher_of(compiled: Any, values: tuple[object, ...]) -> Launcher:
    """The launcher of a build that takes arguments like `values`.

    On CUDA, Triton wraps it in Python, which is left out if a dry run shows that it only adds flags.
    """
    run, fixed = compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)
    get_stream = triton.runtime.driver.active.get_current_stream
    if inspect.isbuiltin(getattr(run, "launch", None)):
        seen: list[object] = []
        dry = copy.copy(run)
        dry.launch = lambda *args: seen.extend(args)
        dry(1, 2, 3, 0, *fixed, *values)
        inner = tuple(seen[4 : -len(values)])
        only_flags = all(each is None or isinstance(each, int) or each is compiled.packed_metadata for each in inner)
        if only_flags and seen == [1, 2, 3, 0, *inner, *values]:
            return Launcher(run.launch, inner, get_stream)
    return Launcher(run, fixed, get_stream)
