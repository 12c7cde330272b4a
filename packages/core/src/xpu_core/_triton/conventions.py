"""How callers hand a launch to a compiled kernel, and how that maps to the parameters of its SPIR-V."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from xpu_core._errors import ArgumentError, BuildError
from xpu_core._spirv import EntryPoint
from xpu_core._types import Param

# Grid (3), stream, function, metadata, launch metadata, enter hook, exit hook.
_LEADING = 9
# Until April 2024: grid (3), warps, CTAs, cluster (3), local memory, stream, function, enter hook, exit hook, metadata.
_OLD_LEADING = 14
_TYPE_NAMES = {"u1": "i1", "int1": "i1", "f32": "fp32"}


class _Leaf(NamedTuple):
    """A scalar or a pointer. `path` is the index of its argument, then indices into nested tuples."""

    path: tuple[int, ...]
    name: str
    type: str


class Signature:
    """The arguments of one specialisation. Constants are compiled in, and tuples are flattened depth first."""

    def __init__(self, src: Any) -> None:
        self._src = src
        self._names: list[str] = list(src.fn.arg_names)
        self._constants = {self._path(key): value for key, value in src.constants.items()}
        self._types = {self._path(key): kind for key, kind in src.signature.items()}
        leaves = (leaf for path, kind in sorted(self._types.items()) for leaf in self._flatten(path, kind))
        self._leaves = [leaf for leaf in leaves if leaf.type != "constexpr"]

    def _path(self, key: Any) -> tuple[int, ...]:
        if isinstance(key, tuple):
            return key
        return (self._names.index(key) if isinstance(key, str) else key,)

    def _flatten(self, path: tuple[int, ...], kind: Any) -> Iterator[_Leaf]:
        if path in self._constants:
            return
        if isinstance(kind, tuple | list):
            for index, item in enumerate(kind):
                yield from self._flatten((*path, index), item)
        else:
            yield _Leaf(path, self._name(path), _TYPE_NAMES.get(kind, kind))

    def _name(self, path: tuple[int, ...]) -> str:
        return self._names[path[0]] + "".join(f"[{index}]" for index in path[1:])

    def describe(self) -> list[str]:
        """Each value as `name: type` or `name=constant`. `:16` marks one that is known to be a multiple of 16."""
        attrs = self._src.attrs
        if isinstance(attrs, dict):
            aligned = {path for path, marks in attrs.items() if marks}
        else:
            aligned = {(index,) for index in attrs.divisibility_16}
        parts = {leaf.path: f"{leaf.name}: {leaf.type}{':16' * (leaf.path in aligned)}" for leaf in self._leaves}
        parts |= {path: f"{self._name(path)}={_constant(value)}" for path, value in self._constants.items()}
        return [parts[path] for path in sorted(parts)]

    def params(self, entry: EntryPoint, local_memory_bytes: int) -> tuple[Param, ...]:
        """Widths and hidden parameters are read from the SPIR-V, since each Triton has its own."""
        if len(entry.params) < len(self._leaves):
            raise BuildError(f"its SPIR-V has {len(entry.params)} parameters for {len(self._leaves)} arguments")
        params = [
            Param(leaf.name, "ptr" if leaf.type[0] == "*" else leaf.type, found.size_bytes)
            for leaf, found in zip(self._leaves, entry.params, strict=False)
        ]
        for found in entry.params[len(params) :]:
            if found.kind not in ("ptr", "local"):
                raise BuildError(f"this Triton adds a hidden {found.kind} parameter that xpu-core does not know")
            is_local = found.kind == "local"
            params.append(
                Param("local memory", "local", local_memory_bytes) if is_local else Param("scratch", "null", 8)
            )
        return tuple(params)

    @functools.cached_property
    def _layouts(self) -> dict[int, Callable[[tuple[Any, ...]], Any]]:
        """By the number of values passed: a function from `run`'s arguments to the launcher's.

        Callers pass all arguments, or all but those declared constexpr, or only those that are not compiled in.
        """
        everything = range(len(self._names))
        declared = {param.num for param in self._src.fn.params if param.is_constexpr}
        live = {leaf.path[0] for leaf in self._leaves}
        layouts = {}
        for passed in (sorted(live), [i for i in everything if i not in declared or i in live], list(everything)):
            paths = [(_LEADING + passed.index(leaf.path[0]), *leaf.path[1:]) for leaf in self._leaves]
            layouts[len(passed)] = _picker([(0,), (1,), (2,), (3,), *paths])
        return layouts

    def make_run(self, launch: Callable[..., None], *, hooks: bool = True) -> Callable[..., None]:
        """`CompiledKernel.run`: takes any of Triton's conventions, and calls `launch(x, y, z, stream, *values)`."""
        layouts = {_LEADING + count: pick for count, pick in self._layouts.items()}
        name = self._src.name

        def run(*args: Any) -> None:
            if len(args) >= _OLD_LEADING and type(args[5]) is int and len(args) - 5 in layouts:
                args = (*args[:3], args[9], args[10], args[13], args[13], args[11], args[12], *args[_OLD_LEADING:])
            pick = layouts.get(len(args))
            if pick is None or type(args[5]) is int:
                counts = " or ".join(str(count) for count in sorted(self._layouts, reverse=True))
                raise ArgumentError(
                    f"Kernel {name} expects {_LEADING} launch arguments ({_OLD_LEADING} in Triton's old convention) "
                    f"and then {counts} of its own ({', '.join(self._names)}), but {len(args)} came in all"
                )
            if args[7] is not None and hooks:
                args[7](args[6])
            launch(*pick(args))
            if args[8] is not None and hooks:
                args[8](args[6])

        return run


def _picker(paths: list[tuple[int, ...]]) -> Callable[[tuple[Any, ...]], Any]:
    if all(len(path) == 1 for path in paths):
        return operator.itemgetter(*(path[0] for path in paths))

    def pick(args: tuple[Any, ...]) -> list[Any]:
        try:
            return [functools.reduce(operator.getitem, path, args) for path in paths]
        except (IndexError, TypeError):
            raise ArgumentError("A tuple argument does not have the shape that the kernel was compiled for") from None

    return pick


def _constant(value: Any) -> str:
    value = value.value if type(value).__name__ == "constexpr" else value
    if isinstance(value, tuple):
        return f"({', '.join(map(_constant, value))})"
    if hasattr(value, "fn") and hasattr(value, "__name__"):
        return str(value.__name__)
    return str(value) if type(value).__name__ == "dtype" else repr(value)
