"""A normal form for the expressions of a graph, and a pattern matcher for it.

Two terms are equal if they are equal in exact arithmetic, so they omit casts to float32 and to another tensor's dtype.
`dtype_sources` recovers the effect of those casts on a result's dtype.
"""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from xpu_core_kernels._hf.proof import trace

_REQUIRED = object()
_PARAMETERS: dict[str, dict[str, object]] = {
    **{name: {} for name in ("neg", "rsqrt", "sqrt", "square", "sigmoid", "tanh", "erf")},
    **{name: {} for name in ("view_as_complex", "view_as_real", "leading")},
    **{name: {"other": _REQUIRED} for name in ("add", "sub", "mul", "div", "floordiv", "getitem", "getattr")},
    **{name: {"inplace": False} for name in ("silu", "relu")},
    **{name: {"dim": 0} for name in ("cat", "stack", "unbind")},
    "pow": {"exponent": _REQUIRED},
    "mean": {"dim": None, "keepdim": False},
    "size": {"dim": None},
    "chunk": {"chunks": _REQUIRED, "dim": 0},
    "flatten": {"start_dim": 0, "end_dim": -1},
    "clamp": {"min": None, "max": None},
    "gelu": {"approximate": "none"},
    "layer_norm": {"normalized_shape": _REQUIRED, "weight": None, "bias": None, "eps": 1e-5},
    "rms_norm": {"normalized_shape": _REQUIRED, "weight": None, "eps": None},
}
_SYNONYMS = {"truediv": "div", "divide": "div", "multiply": "mul", "clip": "clamp", "concat": "cat"}
_KEEP_FIRST_DTYPE = ("layer_norm", "rms_norm", "getitem", "reshape", "flatten", "chunk")


@dataclass(frozen=True)
class Term:
    op: str
    args: tuple[Any, ...]
    node: fx.Node | None = field(default=None, compare=False)
    """What computes it, before any cast."""


def _name(node: fx.Node) -> str | None:
    if node.op == "call_method":
        return _SYNONYMS.get(str(node.target), str(node.target))
    home = str(getattr(node.target, "__module__", None))
    if node.op == "call_function" and (
        home.split(".")[0] in ("torch", "_operator", "builtins") or home == trace.__name__
    ):
        name: str = node.target.__name__  # type: ignore[union-attr]
        return _SYNONYMS.get(name, name)
    return None


def _cast_target(node: fx.Node) -> Any:
    """float32 or a tensor, if `node` only converts to that one's dtype."""
    name, others = _name(node), [*node.args[1:], *node.kwargs.values()]
    if node.op != "call_method":
        return None
    if name == "float" and not others:
        return torch.float32
    if name in ("to", "type", "type_as") and len(others) == 1:
        target: Any = others[0]
        if name == "type_as" or target is torch.float32:
            return target
        if isinstance(target, fx.Node) and target.target is getattr and target.args[1] == "dtype":
            return target.args[0]
    return None


class Terms:
    """The terms of one graph."""

    def __init__(self) -> None:
        self._known: dict[fx.Node, Term] = {}

    def of(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(self.of, value))
        if isinstance(value, slice):
            return Term("range", self.of((value.start or 0, value.stop, value.step or 1)))
        if not isinstance(value, fx.Node):
            return value
        if value not in self._known:
            is_cast = _cast_target(value) is not None
            self._known[value] = self.of(value.args[0]) if is_cast else Term(*self._spelled(value), value)
        return self._known[value]

    def _spelled(self, node: fx.Node) -> tuple[str, tuple[Any, ...]]:
        name = _name(node)
        if "path" in node.meta:
            return "attribute", (node.meta["path"], node.meta["is_vector"])
        if name == "reshape" and node.target is trace.reshape:
            return name, self.of(node.args)
        if name == "call_module" and not node.kwargs:
            return name, (node, *self.of(node.args))  # A second call may give another result.
        parameters = _PARAMETERS.get(name or "")
        if name and parameters is not None and 1 <= len(node.args) <= 1 + len(parameters):
            values = parameters | dict(zip(parameters, node.args[1:], strict=False)) | dict(node.kwargs)
            if len(values) == len(parameters) and _REQUIRED not in values.values():
                return _simplified(name, self.of((node.args[0], *values.values())))
        return "opaque", (node,)


def _simplified(op: str, args: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
    x = args[0]
    match op, args[1:]:
        case "neg", ():
            return "mul", (-1, x)
        case "sub", (y,):
            return "add", (x, Term("mul", (-1, y)))
        case "div", (int() | float() as y,) if y:
            return "mul", (x, 1 / y)
        case "div", (y,):
            return "mul", (x, Term(*_simplified("pow", (y, -1))))
        case "mul", (y,) if x == y:
            return "pow", (x, 2)
        case (("rsqrt" | "sqrt" | "square"), ()):
            return "pow", (x, {"rsqrt": -0.5, "sqrt": 0.5, "square": 2}[op])
        case "pow", (-1,) if isinstance(x, Term) and x.op == "pow" and x.args[1] == 0.5:
            return "pow", (x.args[0], -0.5)
        case "mean", ((-1,), keep):
            return op, (x, -1, keep)
        case "getitem", (int() as index,) if x.op == "getattr" and x.args[1] == "shape":
            return "size", (x.args[0], index)
        case "getitem", ((first, Term("range", bounds)),) if first is Ellipsis:
            return "slice", (x, *bounds)
    return op, args


def dtype_sources(value: Any, operands: Collection[fx.Node]) -> frozenset[Any]:
    """The tensors, and perhaps float32, whose promoted dtype `value` has, followed no further back than `operands`."""
    if isinstance(value, list | tuple):
        return frozenset().union(*(dtype_sources(each, operands) for each in value))
    if not isinstance(value, fx.Node):
        return frozenset([value] if value is torch.float32 else [])
    name = _name(value)
    if value in operands:
        return frozenset([value])
    if (target := _cast_target(value)) is not None:
        return dtype_sources(target, operands)
    if name == "view_as_real":
        return frozenset([torch.float32])
    if name in _KEEP_FIRST_DTYPE:
        return dtype_sources(value.args[0], operands)
    if name in _PARAMETERS and name != "getattr":
        return dtype_sources(value.args, operands)
    return frozenset([value])


def _is_computed(value: object) -> bool:
    return isinstance(value, Term) and value.node is not None


@dataclass(frozen=True)
class Variable:
    """Matches what `fits`, and the same thing wherever its name occurs. By default that is any computed value."""

    name: str
    fits: Callable[[Any], bool] = _is_computed


class Either:
    def __init__(self, *patterns: object) -> None:
        self.patterns = patterns


@dataclass(frozen=True)
class Named:
    """Matches as `pattern` does, and gives what it matched a name."""

    name: str
    pattern: object


def matches(pattern: Any, value: Any, found: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Each way in which `value` has the form of `pattern`. A tuple is an operation and its arguments, a list a list."""
    if isinstance(pattern, Variable):
        if pattern.fits(value) and found.get(pattern.name, value) == value:
            yield {pattern.name: value} | found
    elif isinstance(pattern, Named):
        yield from matches(pattern.pattern, value, found | {pattern.name: value})
    elif isinstance(pattern, Either):
        for each in pattern.patterns:
            yield from matches(each, value, found)
    elif isinstance(pattern, tuple):
        if isinstance(value, Term) and value.op == pattern[0]:
            yield from matches(list(pattern[1:]), value.args, found)
            if value.op in ("add", "mul"):
                yield from matches(list(pattern[1:]), value.args[::-1], found)
    elif isinstance(pattern, list):
        if isinstance(value, tuple) and len(value) == len(pattern):
            if not pattern:
                yield found
            for first in matches(pattern[0], value[0], found) if pattern else ():
                yield from matches(pattern[1:], value[1:], first)
    elif pattern == value or (type(pattern) is type(value) is float and math.isclose(pattern, value, rel_tol=1e-12)):
        yield found
