"""Replaces the formulas in a graph by fused ops. All else stays, in its order."""

import operator
from collections.abc import Callable, Collection
from typing import Any

from torch import fx, nn

from xpu_core_kernels._hf.leaves import leaf
from xpu_core_kernels._hf.proof import calls
from xpu_core_kernels._hf.proof.formulas import RULES, Call
from xpu_core_kernels._hf.proof.purity import UnprovenError
from xpu_core_kernels._hf.proof.terms import Term, Terms, dtype_sources, matches
from xpu_core_kernels._hf.proof.trace import call_module

_Plan = dict[fx.Node, tuple[Call, frozenset[Any]] | None]
"""The nodes that are needed: None to keep one, or the call that replaces it, and the sources of its dtype."""
OVERWRITE = "overwrite"
"""Among the ops, this asks for a function that may overwrite its first two arguments, if only a rope reads them."""


def rewrite(graph: fx.Graph, ops: Collection[str]) -> tuple[Callable[..., Any], tuple[str, ...]]:
    """The function that the graph becomes, and the ops that it calls."""
    plan = _plan(graph, ops)
    chosen = [entry[0] for entry in plan.values() if entry]
    if not chosen:
        raise UnprovenError("it computes none of the ops' formulas")
    absorbed = {node for call in chosen for node in call.absorbed[:-1]}
    replaced = {call.absorbed[-1] for call in chosen if call.absorbed}
    for node in graph.nodes:
        if node.target is call_module and node not in replaced and (node in plan) == (node in absorbed):
            raise UnprovenError("it has another use for one of its layers")
    result = _emit(graph, plan)
    if OVERWRITE in ops:
        _rope_of_arguments(result).update_kwarg("is_private", True)
    return fx.GraphModule(nn.Module(), result).forward, tuple(dict.fromkeys(call.op for call in chosen))


def _rope_of_arguments(graph: fx.Graph) -> fx.Node:
    """The call that rotates the first two arguments. Nothing else may use more of them than their shape and dtype."""
    pair = tuple(node for node in graph.nodes if node.op == "placeholder")[:2]
    readers: list[fx.Node] = [
        user
        for node in pair
        for user in node.users
        if not (user.target is calls.cast and user.args[0] is not node)
        and not (user.target is getattr and user.args[1] in ("shape", "dtype"))
    ]
    if len(readers) != 2 or readers[0].target is not leaf(calls.rope_both) or readers[0].args[:2] != pair:
        raise UnprovenError("it has another use for what it rotates")
    return readers[0]


def _plan(graph: fx.Graph, ops: Collection[str]) -> _Plan:
    """Choose the replacements. Walking back from the output finds the largest formula first."""
    terms, needed = Terms(), {node for node in graph.nodes if node.op in ("placeholder", "output")}
    plan: _Plan = {}
    for node in reversed(graph.nodes):
        if node in needed:
            entry = plan[node] = None if node.op in ("placeholder", "output") else _call_for(node, terms, ops)
            inputs = (entry[0].args, dict(entry[0].options), list(entry[1])) if entry else node.all_input_nodes
            fx.node.map_arg(inputs, needed.add)
    return plan


def _call_for(node: fx.Node, terms: Terms, ops: Collection[str]) -> tuple[Call, frozenset[Any]] | None:
    for pattern, rule in RULES:
        for match in matches(pattern, terms.of(node), {}):
            found = {name: _as_argument(value) for name, value in match.items()}
            operands = [
                found[name] for name in ("x", "a", "b", "gate", "weight", "bias", "cos", "sin") if name in found
            ]
            dtype = dtype_sources(node, operands)
            call = rule(found, dtype)
            if call is not None and call.op in ops:
                return call, frozenset() if call.dtype_of is None else dtype
    return None


def _as_argument(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_as_argument, value))
    return value.node if isinstance(value, Term) else value


def _emit(graph: fx.Graph, plan: _Plan) -> fx.Graph:
    result = fx.Graph()
    new: dict[Any, Any] = {}
    rotated: dict[fx.Node, fx.Node] = {}

    def moved(value: Any) -> Any:
        return fx.node.map_arg(value, new.__getitem__)

    for node in graph.nodes:
        if node not in plan:
            continue
        entry = plan[node]
        if entry is None:
            new[node] = result.node_copy(node, new.__getitem__)
            continue
        call, dtype = entry
        args, options, sources = moved(call.args), moved(dict(call.options)), moved(tuple(dtype))
        if call.dtype_of and not dtype <= set(call.dtype_of):
            args = (result.call_function(calls.cast, (args[0], args[0], *sources)), *args[1:])
        elif twin := _rope_twin(node, plan, new):
            both = result.call_function(leaf(calls.rope_both), (args[0], new[twin[1]], *args[1:]), options)
            rotated[node], rotated[twin[0]] = (result.call_function(operator.getitem, (both, i)) for i in (0, 1))
        function = call.function if call.absorbed else leaf(call.function)  # A trace must see the modules' calls.
        new[node] = rotated.get(node) or result.call_function(function, args, options)
        if call.dtype_of and dtype != set(call.dtype_of):
            new[node] = result.call_function(calls.cast, (new[node], *sources))
    return result


def _rope_twin(node: fx.Node, plan: _Plan, ready: Collection[fx.Node]) -> tuple[fx.Node, fx.Node] | None:
    """If `node` is the first of just two ropes with the same tables: the second, and what that rotates."""
    ropes = [(each, *entry) for each, entry in plan.items() if entry and entry[0].function is calls.rope]
    if len(ropes) != 2:
        return None
    (later, second, dtype), (earlier, first, _) = ropes
    is_alike = first.args[1:] == second.args[1:] and first.options == second.options and dtype <= set(second.args)
    return (later, second.args[0]) if earlier is node and is_alike and second.args[0] in ready else None
