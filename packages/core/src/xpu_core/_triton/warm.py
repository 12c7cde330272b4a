"""`kernel[grid](...)` for a call like one that Triton has already answered.

Triton finds a kernel by printing its arguments' types into a string. Here each call that it has answered gets a
generated function, which launches the same kernel for the calls like it and declines all others. Whatever is new or
unusual goes to Triton, and so does every error.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable
from typing import Any

from xpu_core._triton.jit import compiled_kernels, launch_settings
from xpu_core._triton.launch_function import Convention, LaunchFunction
from xpu_core._triton.specialisation import is_fully_known

#: From a function, a grid, arguments and keywords to the kernel that it launched, or to None if it declines.
Launch = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]

_MAX_GROUPS, _MAX_IN_GROUP = 1024, 64
_HASHABLE = (int, float, str)
_ABSENT: Any = object()
_NOTHING_CHANGED = (
    "current_device() == device and launch_settings() == settings and function.debug == debug"
    " and not function.pre_run_hooks and function.device_caches[device][0].get(name) is kernel and kernel.run is run"
    " and (not function.used_global_vals or same_globals(function))"
)


class WarmCalls:
    """The calls of one function under one runtime. `ask_triton` is the original `JITFunction.run`."""

    def __init__(self, function: Any, ask_triton: Callable[..., Any], current_device: Callable[[], int]) -> None:
        self._ask_triton, self._current_device = ask_triton, current_device
        self._constexprs = [(param.num, param.name) for param in function.params if param.is_constexpr]
        kinds = [parameter.kind for parameter in function.signature.parameters.values()]
        self._is_variadic = inspect.Parameter.VAR_POSITIONAL in kinds
        self._groups: dict[Hashable, list[Launch]] = {}
        #: Tried first, as a call is mostly like the one before it. `run` is for those that it declines.
        self.latest: Launch = lambda function, grid, args, kwargs: None

    def run(self, function: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        group = self._group_of(args, kwargs)
        for launch in self._groups.get(group, ()):
            if launch is not self.latest and (kernel := launch(function, grid, args, kwargs)):
                self.latest = launch
                return kernel
        kernel = self._ask_triton(function, *args, grid=grid, warmup=False, **kwargs)
        if generated := self._generate(function, kernel, args, kwargs):
            if len(self._groups) >= _MAX_GROUPS:
                self._groups.clear()
            self._groups[group] = [generated, *self._groups.get(group, ())][:_MAX_IN_GROUP]
            self.latest = generated
        return kernel

    def _group_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
        """Narrows the search for a call's function, and decides nothing: that has its own guards."""
        constants = [args[place] if place < len(args) else kwargs.get(name) for place, name in self._constexprs]
        return tuple([value for value in (*constants, kwargs.get("num_warps")) if isinstance(value, _HASHABLE)])

    def _generate(self, function: Any, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Launch | None:
        device, settings = self._current_device(), launch_settings()
        if settings is None or function.pre_run_hooks or self._is_variadic:
            return None
        if not all(map(is_fully_known, (*args, *kwargs.values()))):
            return None
        newest_first = reversed(list(compiled_kernels(function, device).items()))
        if not (name := next((name for name, other in newest_first if other is kernel), "")):
            return None
        variables = {param.name: f"a{param.num}" for param in function.params}
        by_name = ", ".join(f"{name!r}: {variable}" for name, variable in variables.items())
        convention = Convention(
            parameters="function, grid, args, kwargs",
            unpack=[
                f"[{', '.join(list(variables.values())[: len(args)])}] = args",
                *(f"{variables[name]} = kwargs[{name!r}]" for name in kwargs if name in variables),
            ],
            read_grid=f"grid = grid({{{by_name}}}) if callable(grid) else grid; "
            "x, y, z = (grid[0], 1, 1) if len(grid) < 2 else (*grid, 1)[:3]",
            stream="current_stream(device)",
            result="kernel",
            otherwise="None",
        )
        scope = {"kernel": kernel, "run": kernel.run, "name": name, "settings": settings, "debug": function.debug}
        scope |= {"current_device": self._current_device, "launch_settings": launch_settings}
        scope["same_globals"] = _same_globals
        examples = dict(zip(function.arg_names, args, strict=False)) | kwargs
        launch = LaunchFunction(function, list(examples), convention, scope)
        options = [name for name in kwargs if name not in variables]
        also = f"len(kwargs) == {len(kwargs)} and {_NOTHING_CHANGED}"
        launch.add(kernel, examples, exact=True, options=options, also=also)
        return launch.function  # type: ignore[no-any-return]


def _same_globals(function: Any) -> bool:
    """Whether the globals that the kernel reads still have the values that were compiled in."""
    for (name, _), (value, scope) in function.used_global_vals.items():
        now = scope.get(name, _ABSENT)
        if now is not value and now != value:
            return False
    return True
