"""`kernel[grid](...)` for a call like one that Triton has already answered.

Triton finds a kernel by printing its arguments' types into a string. Here the key is a tuple, which tells apart at
least the calls that Triton does. A call like the one before it needs not even that. Whatever is new or unusual goes to
Triton, and so does every error.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from triton import language

from xpu_core._triton.jit import compiled_kernels, launch_settings
from xpu_core._triton.repeat import Repeat, write_repeat

_MAX_CALLS = 1024
_ABSENT: Any = object()
_NOTHING_CHANGED = (
    "current_device() == device and launch_settings() == settings and function.debug == debug"
    " and not function.pre_run_hooks and compiled_kernels(function, device).get(name) is kernel and kernel.run is run"
    " and (not function.used_global_vals or same_globals(function))"
)


class _Form(NamedTuple):
    """One way to spell a call: so many positional arguments, then these keywords."""

    #: For each value of the call, whether it is compiled in.
    is_constant: tuple[bool, ...]
    defaults: tuple[Any, ...]
    #: From the call's values and `defaults` to the kernel's arguments, in order.
    arrange: Callable[[tuple[Any, ...]], tuple[Any, ...]]
    #: A kernel and its key in Triton's cache, by our key.
    kernels: dict[tuple[Any, ...] | None, tuple[Any, str]]
    #: By our key: the kernel's `run`, and the function that was written for it.
    repeats: dict[tuple[Any, ...] | None, tuple[Any, Repeat]]


class WarmCalls:
    """The calls of one function under one runtime. `ask_triton` is the original `JITFunction.run`."""

    def __init__(self, ask_triton: Callable[..., Any], device: Callable[[], int], stream: Callable[[int], int]) -> None:
        self._ask_triton, self._device, self._stream = ask_triton, device, stream
        self._forms: dict[tuple[Any, ...], _Form] = {}
        self.repeat: Repeat = _no_repeat
        """Serves calls like the latest. `run` is for those that it turns down."""

    def run(self, function: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        spelling, values = (len(args), *kwargs), (*args, *kwargs.values())
        form, device, settings = self._forms.get(spelling), self._device(), launch_settings()
        if form and settings is not None and not function.pre_run_hooks:
            key = _key([device, settings, function.debug], form.is_constant, values)
            kernel, name = form.kernels.get(key) or (_ABSENT, "")
            if compiled_kernels(function, device).get(name, False) is kernel and _same_globals(function):
                written = form.repeats.get(key)
                if written is None or written[0] is not kernel.run:
                    repeat = self._write(function, form, args, kwargs, kernel=kernel, name=name, settings=settings)
                    written = form.repeats[key] = (kernel.run, repeat)
                self.repeat = written[1]
                arguments = form.arrange(values + form.defaults)
                if callable(grid):
                    grid = grid(dict(zip(function.arg_names, arguments, strict=True)))
                x, y, z = (grid[0], 1, 1) if len(grid) < 2 else (*grid, 1)[:3]
                stream, metadata = self._stream(device), kernel.packed_metadata
                kernel.run(x, y, z, stream, kernel.function, metadata, None, None, None, *arguments)
                return kernel
        kernel = self._ask_triton(function, *args, grid=grid, warmup=False, **kwargs)
        form = form or self._learn_form(function, spelling)
        if (
            form
            and settings is not None
            and (key := _key([device, settings, function.debug], form.is_constant, values))
        ):
            if len(form.kernels) >= _MAX_CALLS:
                form.kernels.clear()
                form.repeats.clear()
            newest_first = reversed(list(compiled_kernels(function, device).items()))
            if name := next((name for name, other in newest_first if other is kernel), ""):
                form.kernels[key] = (kernel, name)
        return kernel

    def _write(self, function: Any, form: _Form, args: tuple[Any, ...], kwargs: dict[str, Any], **scope: Any) -> Repeat:
        run = scope["kernel"].run
        if not hasattr(run, "launcher"):  # Triton's own launcher, or a stand-in that waits for arguments to time
            return _no_repeat
        scope |= {"run": run, "launcher": run.launcher, "device": self._device(), "debug": function.debug}
        scope |= {"current_device": self._device, "stream": self._stream, "launch_settings": launch_settings}
        scope |= {"compiled_kernels": compiled_kernels, "same_globals": _same_globals}
        defaults = {name: parameter.default for name, parameter in function.signature.parameters.items()}
        return write_repeat(function.arg_names, args, kwargs, form.is_constant, defaults, _NOTHING_CHANGED, scope)

    def _learn_form(self, function: Any, spelling: tuple[Any, ...]) -> _Form | None:
        parameters = function.signature.parameters
        if any(parameter.kind is inspect.Parameter.VAR_POSITIONAL for parameter in parameters.values()):
            return None
        given = [*function.arg_names[: spelling[0]], *spelling[1:]]
        left_out = [name for name in function.arg_names if name not in given]
        variable = {param.name for param in function.params if not param.is_constexpr}
        places = [[*given, *left_out].index(name) for name in function.arg_names]
        form = self._forms[spelling] = _Form(
            is_constant=tuple(name not in variable for name in given),
            defaults=tuple(parameters[name].default for name in left_out),
            arrange=operator.itemgetter(slice(len(places)))
            if places == list(range(len(places)))
            else lambda values: tuple([values[place] for place in places]),
            kernels={},
            repeats={},
        )
        return form


def _no_repeat(function: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Turns down every call."""


def _key(key: list[Any], is_constant: tuple[bool, ...], values: tuple[Any, ...]) -> tuple[Any, ...] | None:
    for constant, value in zip(is_constant, values):  # noqa: B905 - equal by the call's spelling, and this is hot
        kind = type(value)
        if constant:
            if kind is language.constexpr:
                key.append(kind)
                value = value.value
                kind = type(value)
            if kind is int or kind is str or value is None:
                key.append(value)
            elif kind is bool or kind is float or kind is language.dtype:
                key.append((kind, str(value)))  # True equals 1, and 0.0 equals -0.0
            else:
                return None
        elif kind is int:
            width = 32 if -0x8000_0000 <= value < 0x8000_0000 else 64 if value < 0x8000_0000_0000_0000 else 65
            key.append(1 if value == 1 else width if value & 15 else -width)
        elif kind is float or value is None:
            key.append(kind)
        elif kind is bool:
            key.append("true" if value else "false")
        else:
            try:
                key.append((kind, value.dtype, not value.data_ptr() & 15))
            except AttributeError:  # a tuple or a descriptor
                return None
    return tuple(key)


def _same_globals(function: Any) -> bool:
    for (name, _), (value, scope) in function.used_global_vals.items():
        now = scope.get(name, _ABSENT)
        if now is not value and now != value:
            return False
    return True
