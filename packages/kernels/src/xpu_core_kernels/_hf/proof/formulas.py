"""The formulas of the fused ops, as patterns, and the calls that take their place. The first rule that fits is used."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import fx

from xpu_core_kernels._hf.proof import calls
from xpu_core_kernels._hf.proof.terms import Either, Named, Term, Variable
from xpu_core_kernels._ops.activations.glu import swiglu
from xpu_core_kernels._ops.activations.relu_squared import relu_squared
from xpu_core_kernels._ops.norms.gated import gated_rms_norm
from xpu_core_kernels._ops.norms.rms_norm import rms_norm

Found = Mapping[str, Any]
"""A pattern's variables: nodes, and constants as they are."""


class Call(NamedTuple):
    op: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    options: Mapping[str, Any]
    dtype_of: tuple[Any, ...] | None
    """The arguments whose promoted dtype the result has, or None if it is the formula's in any case."""
    absorbed: tuple[fx.Node, ...] = ()
    """The calls of modules that `function` makes in the graph's place."""


Rule = Callable[[Found, frozenset[Any]], Call | None]
RULES: list[tuple[object, Rule]] = []


def _rule(*patterns: object) -> Callable[[Rule], Rule]:
    def add(rule: Rule) -> Rule:
        RULES.append((Either(*patterns), rule))
        return rule

    return add


def _is_vector(value: object) -> bool:
    """Whether it is one of the module's vectors, or computed from those and numbers alone."""
    if not isinstance(value, Term) or value.node is None:
        return False
    if value.op in ("add", "mul"):
        return all(_is_number(each) or _is_vector(each) for each in value.args)
    return value.op == "attribute" and bool(value.args[1])


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _anything(name: str) -> Variable:
    return Variable(name, lambda value: True)


X, A, B, GATE, COS, SIN = map(Variable, ("x", "a", "b", "gate", "cos", "sin"))
WEIGHT, BIAS = Variable("weight", _is_vector), Variable("bias", _is_vector)
EPS, OFFSET, ALPHA, LIMIT, FLOOR = (Variable(n, _is_number) for n in ("eps", "offset", "alpha", "limit", "floor"))


def _halves(x: object) -> tuple[Either, Either]:
    half = ("floordiv", ("size", x, -1), 2)
    first, second = (("getitem", ("chunk", x, 2, -1), index) for index in (0, 1))
    return Either(first, ("slice", x, 0, half, 1)), Either(second, ("slice", x, half, None, 1))


def _pairs(x: object) -> tuple[Either, Either]:
    members = ("unbind", ("reshape", x, ("leading", x), -1, 2), -1)
    even, odd = (Either(("slice", x, index, None, 2), ("getitem", members, index)) for index in (0, 1))
    return even, odd


def _silu(x: object) -> Either:
    return Either(("silu", x, False), ("mul", x, ("sigmoid", x)))


# Norms


def _normed(x: object) -> tuple[object, ...]:
    return "mul", x, ("pow", ("add", ("mean", ("pow", x, 2), -1, True), EPS), -0.5)


def _weighted(x: object) -> Either:
    return Either(("mul", x, WEIGHT), x)


def _group_normed(x: object) -> Either:
    groups = _normed(("reshape", x, ("leading", x), _anything("groups"), Variable("group_size", _is_number)))
    return Either(("reshape", groups, ("leading", x), _anything("width")), ("flatten", groups, -2, -1))


_CENTRED = _weighted(_normed(("add", X, ("mul", -1, ("mean", X, -1, True)))))
_GATED = Named("gated_first", ("mul", X, _silu(GATE)))
_SHAPE = _anything("shape")


@_rule(("layer_norm", X, _SHAPE, _anything("weight"), _anything("bias"), EPS), ("add", _CENTRED, BIAS), _CENTRED)
def _layer_norm(found: Found, dtype: frozenset[Any]) -> Call:
    args = (found["x"], found.get("shape"), found.get("weight"), found.get("bias"), found["eps"])
    return Call("layer_norm", calls.layer_norm, args, {}, args[:1])


@_rule(
    ("mul", _weighted(_normed(X)), _silu(GATE)),
    _weighted(Either(_normed(_GATED), _group_normed(_GATED), _group_normed(X))),
)
def _gated_rms_norm(found: Found, dtype: frozenset[Any]) -> Call:
    args = (found["x"], found.get("gate"), found.get("weight"), found["eps"])
    options = {"group_size": found.get("group_size"), "norm_before_gate": "gated_first" not in found}
    return Call("gated_rms_norm", gated_rms_norm, args, options, args[:1])


@_rule(("mul", _normed(X), ("add", WEIGHT, OFFSET)), _weighted(_normed(X)))
def _rms_norm(found: Found, dtype: frozenset[Any]) -> Call:
    x, weight = found["x"], found.get("weight")
    mode, dtype_of = ("llama", (x, weight)) if weight in dtype else ("gemma", (x,))
    return Call("rms_norm", rms_norm, (x, weight, found["eps"], found.get("offset", 0.0), mode), {}, dtype_of)


@_rule(("rms_norm", X, _SHAPE, _anything("weight"), _anything("eps")))
def _torch_rms_norm(found: Found, dtype: frozenset[Any]) -> Call:
    args = (found["x"], found["shape"], found["weight"], found["eps"])
    return Call("rms_norm", calls.rms_norm, args, {}, args[:1])


# Gated units


def _activated(x: object) -> Either:
    cubic = ("tanh", ("mul", math.sqrt(2 / math.pi), ("add", x, ("mul", 0.044715, ("pow", x, 3)))))
    exact = ("erf", ("mul", x, math.sqrt(0.5)))
    return Either(
        Named("silu", _silu(x)),
        Named("gelu", Either(("gelu", x, "none"), ("mul", ("mul", x, 0.5), ("add", 1, exact)))),
        Named("gelu_tanh", Either(("gelu", x, "tanh"), ("mul", ("mul", x, 0.5), ("add", 1, cubic)))),
    )


def _unit(a: object, b: object) -> tuple[object, ...]:
    return "mul", _activated(a), b


def activation_of(found: Found) -> str:
    return next(name for name in ("silu", "gelu", "gelu_tanh") if name in found)


def _layer(name: str, x: object) -> tuple[object, ...]:
    return "call_module", _anything(f"{name}_call"), Variable(name), x


PACKED_UNIT = _unit(*_halves(A))
_SEPARATE, _PACKED = _unit(_layer("gate", X), _layer("up", X)), _unit(*_halves(_layer("gate", X)))


@_rule(_layer("down", Either(_SEPARATE, _PACKED)))
def _feed_forward(found: Found, dtype: frozenset[Any]) -> Call | None:
    layers = tuple(found[name] for name in ("gate_call", "up_call", "down_call") if name in found)
    graph = layers[0].graph
    between = [node for node in graph.nodes if layers[0] <= node <= layers[-1] and node.op != "placeholder"]
    # The layers must be called in this order, with nothing else between them, and with no cast around them.
    if tuple(node for node in between if node.target is layers[0].target) != layers:
        return None
    if dtype != {layers[-1]} or any(node.target in ("to", "float", "type", "type_as") for node in between):
        return None
    if any(layer.args[1] is not found["x"] for layer in layers[:-1]):
        return None
    activation = activation_of(found)
    args = (found["x"], found["gate"], found.get("up"), found["down"], activation)
    return Call("swiglu" if activation == "silu" else "geglu", calls.feed_forward, args, {}, None, layers)


def _swish_unit(a: object, b: object) -> tuple[object, ...]:
    return "mul", Either(_silu(a), ("mul", a, ("sigmoid", ("mul", a, ALPHA)))), Either(("add", b, OFFSET), b)


@_rule(_swish_unit(("clamp", A, None, LIMIT), ("clamp", B, FLOOR, LIMIT)))
def _clamped_unit(found: Found, dtype: frozenset[Any]) -> Call | None:
    if not 0 < found["limit"] == -found["floor"] < math.inf:
        return None
    args, options = (found["a"], found["b"]), {n: found[n] for n in ("limit", "alpha", "offset") if n in found}
    return Call("swiglu", swiglu, args, options, args)


@_rule(PACKED_UNIT, _unit(A, B))
def _gated_unit(found: Found, dtype: frozenset[Any]) -> Call:
    args, activation = tuple(found[name] for name in "ab" if name in found), activation_of(found)
    return Call("swiglu" if activation == "silu" else "geglu", calls.gated_unit, args, {"activation": activation}, args)


@_rule(("pow", ("relu", X, False), 2))
def _relu_squared(found: Found, dtype: frozenset[Any]) -> Call:
    return Call("relu_squared", relu_squared, (found["x"],), {}, (found["x"],))


# Rope


def _rotated(x: object) -> tuple[object, ...]:
    (first, second), (even, odd) = _halves(x), _pairs(x)
    interleaved = Named("interleaved", ("flatten", ("stack", [("mul", -1, odd), even], -1), -2, -1))
    return "add", ("mul", Either(("cat", [("mul", -1, second), first], -1), interleaved), SIN), ("mul", x, COS)


def _turned(real: object, imaginary: object) -> list[object]:
    return [
        ("add", ("mul", real, COS), ("mul", -1, ("mul", imaginary, SIN))),
        ("add", ("mul", imaginary, COS), ("mul", real, SIN)),
    ]


_SIZE = _anything("size")


@_rule(("cat", [_rotated(("slice", X, 0, _SIZE, 1)), ("slice", X, _SIZE, None, 1)], -1), _rotated(X))
def _rope(found: Found, dtype: frozenset[Any]) -> Call:
    args = (found["x"], found["cos"], found["sin"])
    return Call("rope", calls.rope, args, {"size": found.get("size"), "interleaved": "interleaved" in found}, args)


@_rule(("cat", Either(_turned(*_halves(X)), Named("from_pairs", _turned(*_pairs(X)))), -1))
def _rope_by_angles(found: Found, dtype: frozenset[Any]) -> Call:
    args = (found["x"], found["cos"], found["sin"])
    return Call("rope", calls.rope_by_angles, args, {"from_pairs": "from_pairs" in found}, args)


_COMPLEX = ("mul", ("view_as_complex", ("reshape", X, ("leading", X), -1, 2)), Variable("turns"))


@_rule(("flatten", ("view_as_real", _COMPLEX), Variable("start", _is_number), -1))
def _complex_rope(found: Found, dtype: frozenset[Any]) -> Call:
    return Call("rope", calls.complex_rope, (found["x"], found["turns"], found["start"]), {}, (found["x"],))
