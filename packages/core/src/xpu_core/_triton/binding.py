"""`bind` and `dispatcher`: launch functions that take a grid and the arguments that are not `tl.constexpr`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import triton

from xpu_core._model.errors import ArgumentError
from xpu_core._model.locks import ProcessLock
from xpu_core._triton import jit
from xpu_core._triton.launch_function import Convention, LaunchFunction
from xpu_core._triton.specialisation import MISMATCH


def bind(kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[..., None]:
    compiled, passed = kernel.run(*args, grid=(1,), warmup=True, **kwargs), _variables(kernel)

    def refuse(grid: Any, given: Sequence[Any], stream: Any) -> NoReturn:
        what = f"The bound kernel {compiled.name}"
        if len(given) != len(passed):
            raise ArgumentError(f"{what} takes a grid and {', '.join(passed)}, but got {len(given)} arguments")
        scope = launch.scope | dict(zip(passed.values(), given, strict=True))
        for name, own in guards.items():
            for test, assumption in own:
                if not _holds(test, scope):
                    raise ArgumentError(f"{what} was compiled for an argument {name} that {assumption}. Bind it again")
        raise ArgumentError(f"{what} needs a grid of 1 to 3 integers, not {grid!r}")

    bound = kernel.signature.bind(*args, **{name: kwargs[name] for name in kernel.arg_names if name in kwargs})
    bound.apply_defaults()
    launch = _launch_function(kernel, refuse)
    guards = launch.add(compiled, bound.arguments, exact=False)
    return launch.function  # type: ignore[no-any-return]


def dispatcher(kernel: Any, constants: Mapping[str, Any]) -> Callable[..., None]:
    if not isinstance(kernel, triton.JITFunction):  # Triton's interpreter, which builds nothing
        names = [name for name in kernel.arg_names if name not in constants]
        return lambda grid, *args: kernel[grid](**dict(zip(names, args, strict=False)), **constants)
    passed, lock = _variables(kernel), ProcessLock()

    def ask_triton(grid: Any, args: Sequence[Any], stream: Any) -> None:
        if len(args) != len(passed) or stream is not None:
            raise ArgumentError(
                f"The dispatcher of {kernel.__name__} takes a grid and {', '.join(passed)}, and no more"
            )
        kwargs = dict(zip(passed, args, strict=True)) | dict(constants)
        compiled = kernel[grid](**kwargs)
        # With a hook or a grid function, every call comes this way, also one that has its case already.
        if compiled is not None and not jit.has_launch_hooks() and not callable(grid) and len(grid) <= 3:
            with lock():
                launch.add(compiled, kwargs, exact=True)

    launch = _launch_function(kernel, ask_triton, "if stream is not None or has_launch_hooks(): raise ValueError")
    launch.compile()
    return launch.function  # type: ignore[no-any-return]


def _variables(kernel: Any) -> dict[str, str]:
    """The variable of each parameter that is not `tl.constexpr`, by its name."""
    return {param.name: f"a{param.num}" for param in kernel.params if not param.is_constexpr}


def _launch_function(kernel: Any, otherwise: Callable[[Any, Sequence[Any], Any], None], *first: str) -> LaunchFunction:
    passed = _variables(kernel)
    convention = Convention(
        parameters="grid, /, *args, stream=None",
        unpack=[
            *first,
            f"[{', '.join(passed.values())}] = args",
            "x, y, z = (grid[0], 1, 1) if len(grid) == 1 else (*grid, 1) if len(grid) == 2 else grid",
        ],
        read_grid="",
        stream="current_stream(device) if stream is None else stream",
        result="None",
        otherwise="otherwise(grid, args, stream)",
    )
    scope = {"has_launch_hooks": jit.has_launch_hooks, "otherwise": otherwise}
    return LaunchFunction(kernel, list(passed), convention, scope)


def _holds(test: str, scope: dict[str, Any]) -> bool:
    try:
        return bool(eval(test, scope))
    except MISMATCH:
        return False
