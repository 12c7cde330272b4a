"""Triton's calling conventions for a compiled kernel, and how their arguments map to its SPIR-V parameters."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from xpu_core._formats.spirv import EntryPoint
from xpu_core._model.errors import ArgumentError
from xpu_core._model.locks import cached_property
from xpu_core._model.types import Param
from xpu_core._triton import descriptors
from xpu_core._triton.compatibility import unknown_triton

# The arguments before the kernel's own: grid (3), stream, function, metadata, launch metadata, enter hook, exit hook.
_LEADING = 9
# Until April 2024: grid (3), warps, CTAs, cluster (3), local memory, stream, function, enter hook, exit hook, metadata.
_OLD_LEADING = 14
_TYPE_NAMES = {"u1": "i1", "int1": "i1", "f16": "fp16", "f32": "fp32", "f64": "fp64"}


class _Leaf(NamedTuple):
    """One scalar or pointer that is passed at run time.

    `path` is the index of its argument, then indices into nested tuples. If that leads to a tensor descriptor, `field`
    is the Python suffix that reads the value from it.
    """

    path: tuple[int, ...]
    name: str
    type: str
    field: str = ""

    def expression(self, argument: str) -> str:
        return argument + "".join(f"[{index}]" for index in self.path[1:]) + self.field


class Signature:
    """The arguments of one specialisation. Constants are compiled in, and tuples are flattened depth first."""

    def __init__(self, src: Any) -> None:
        self._src = src
        self.names: list[str] = list(src.fn.arg_names)
        self.constants = {self._path(key): value for key, value in src.constants.items()}
        self._types = {self._path(key): kind for key, kind in src.signature.items()}
        leaves = (leaf for path, kind in sorted(self._types.items()) for leaf in self._flatten(path, kind))
        self._leaves = [leaf for leaf in leaves if leaf.type != "constexpr"]

    def _path(self, key: Any) -> tuple[int, ...]:
        if isinstance(key, tuple):
            return key
        return (self.names.index(key) if isinstance(key, str) else key,)

    def _flatten(self, path: tuple[int, ...], kind: Any) -> Iterator[_Leaf]:
        if path in self.constants:
            return
        if isinstance(kind, tuple | list):
            for index, item in enumerate(kind):
                yield from self._flatten((*path, index), item)
        elif descriptors.is_descriptor(kind):
            for field, part in descriptors.expand(kind):
                yield _Leaf(path, self._name(path) + field.split()[0], part, field)
        else:
            yield _Leaf(path, self._name(path), _TYPE_NAMES.get(kind, kind))

    def _name(self, path: tuple[int, ...]) -> str:
        return self.names[path[0]] + "".join(f"[{index}]" for index in path[1:])

    @cached_property
    def aligned(self) -> set[tuple[int, ...]]:
        """The paths of the values that are known to be multiples of 16."""
        return {path for path, marks in self._src.attrs.items() if marks}

    def describe(self) -> list[str]:
        """Each value as `name: type` or `name=constant`. `:16` marks one that is known to be a multiple of 16."""
        parts = {}
        for leaf in self._leaves:
            kind = (
                functools.reduce(operator.getitem, leaf.path[1:], self._types[leaf.path[:1]])
                if leaf.field
                else leaf.type
            )
            parts[leaf.path] = f"{self._name(leaf.path)}: {kind}{':16' * (leaf.path in self.aligned)}"
        parts |= {path: f"{self._name(path)}={describe_constant(value)}" for path, value in self.constants.items()}
        return [parts[path] for path in sorted(parts)]

    def expressions(self) -> list[str]:
        """A Python expression for each value that a launcher takes, in terms of the kernel's arguments `a0`, `a1`..."""
        return [leaf.expression(f"a{leaf.path[0]}") for leaf in self._leaves]

    def pointers(self) -> list[str]:
        return [leaf.name for leaf in self._leaves if leaf.type[0] == "*"]

    def leaves(self) -> list[tuple[str, str]]:
        """The name and the type of each value that a launcher takes."""
        return [(leaf.name, leaf.type) for leaf in self._leaves]

    def nest(self, values: Sequence[Any], convert: Callable[[str, Any], Any] | None = None) -> list[Any]:
        """The kernel's arguments from a launcher's values. `convert(type, value)` replaces each that is passed."""
        by_path: dict[tuple[int, ...], list[Any]] = {}
        for leaf, value in zip(self._leaves, values, strict=True):
            by_path.setdefault(leaf.path, []).append(value)

        def argument(path: tuple[int, ...], kind: Any) -> Any:
            if path in self.constants:
                return self.constants[path]
            if isinstance(kind, tuple | list):
                items = [argument((*path, index), item) for index, item in enumerate(kind)]
                return type(kind)(*items) if hasattr(kind, "_fields") else tuple(items)
            if not (own := by_path.get(path)):
                return None
            value = descriptors.rebuild(kind, own) if descriptors.is_descriptor(kind) else own[0]
            return convert(_TYPE_NAMES.get(kind, kind), value) if convert else value

        return [argument((index,), self._types.get((index,), "constexpr")) for index in range(len(self.names))]

    def params(self, entry: EntryPoint, local_memory_bytes: int) -> tuple[Param, ...]:
        """The launcher's parameters.

        Widths and hidden parameters vary with Triton, so they are read from the SPIR-V.
        """
        if len(entry.params) < len(self._leaves):
            raise unknown_triton(f"its SPIR-V has {len(entry.params)} parameters for {len(self._leaves)} arguments")
        params = []
        for leaf, found in zip(self._leaves, entry.params, strict=False):
            if (leaf.type[0] == "*") != (found.kind == "ptr") or not found.size_bytes:
                raise unknown_triton(f"it passes {leaf.name} ({leaf.type}) in a new way")
            params.append(Param(leaf.name, "ptr" if found.kind == "ptr" else leaf.type, found.size_bytes))
        for found in entry.params[len(params) :]:
            if found.kind not in ("ptr", "local"):
                raise unknown_triton(f"it adds a hidden {found.kind} parameter")
            is_local = found.kind == "local"
            params.append(
                Param("local memory", "local", local_memory_bytes) if is_local else Param("scratch", "null", 8)
            )
        return tuple(params)

    @cached_property
    def _layouts(self) -> dict[int, Callable[[tuple[Any, ...]], Any]]:
        """For each possible count of kernel arguments, a function from `run`'s arguments to the launcher's.

        Callers pass all arguments, or all but those declared constexpr, or only those that are not compiled in.
        """
        everything = range(len(self.names))
        declared = {param.num for param in self._src.fn.params if param.is_constexpr}
        live = {leaf.path[0] for leaf in self._leaves}
        layouts = {}
        for passed in (sorted(live), [i for i in everything if i not in declared or i in live], list(everything)):
            layouts[len(passed)] = _picker(
                self._leaves, [_LEADING + passed.index(leaf.path[0]) for leaf in self._leaves]
            )
        return layouts

    def make_run(self, launch: Callable[..., None], *, hooks: bool = True) -> Callable[..., None]:
        """`CompiledKernel.run`: takes any of Triton's conventions, and calls `launch(x, y, z, stream, *values)`."""
        layouts = {_LEADING + count: pick for count, pick in self._layouts.items()}

        def run(*args: Any) -> None:
            pick = layouts.get(len(args))
            if pick is None or type(args[5]) is int:  # the old convention has a cluster size there
                args = self._from_old_convention(args)
                pick = layouts[len(args)]
            if args[7] is not None and hooks:
                args[7](args[6])
            launch(*pick(args))
            if args[8] is not None and hooks:
                args[8](args[6])

        vars(run)["launcher"] = launch
        return run

    def _from_old_convention(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if len(args) - _OLD_LEADING in self._layouts and type(args[5]) is int:
            return (*args[:3], args[9], args[10], args[13], args[13], args[11], args[12], *args[_OLD_LEADING:])
        counts = " or ".join(str(count) for count in sorted(self._layouts, reverse=True))
        raise ArgumentError(
            f"Kernel {self._src.name} expects {_LEADING} launch arguments ({_OLD_LEADING} in Triton's old convention) "
            f"and then {counts} of its own ({', '.join(self.names)}), but {len(args)} came in all"
        )


def _picker(leaves: list[_Leaf], places: list[int]) -> Callable[[tuple[Any, ...]], Any]:
    """A function that extracts the grid, the stream and each leaf from `run`'s arguments.

    `places` are the leaves' indices.
    """
    if not any(leaf.expression("") for leaf in leaves):
        return operator.itemgetter(0, 1, 2, 3, *places)
    values = ", ".join(leaf.expression(f"args[{place}]") for leaf, place in zip(leaves, places, strict=True))
    read = eval(f"lambda args: (*args[:4], {values})")

    def pick(args: tuple[Any, ...]) -> Any:
        try:
            return read(args)
        except (AttributeError, IndexError, TypeError):
            raise ArgumentError("A tuple or a descriptor lacks the shape that the kernel was compiled for") from None

    return pick


def describe_constant(value: Any) -> str:
    """A compile-time value as text that is the same in every process."""
    value = value.value if type(value).__name__ == "constexpr" else value
    if isinstance(value, tuple):
        return f"({', '.join(map(describe_constant, value))})"
    if hasattr(value, "fn") and hasattr(value, "__name__"):
        return str(value.__name__)
    return str(value) if type(value).__name__ == "dtype" else repr(value)
