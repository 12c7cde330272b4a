"""Rewrites a traced step to use the kernels for few tokens, each of which does the work of several calls.

The rules look only at which call feeds which, so they know no model. A layer of Llama goes from about 20 launches to 7.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from xpu_core_kernels._hf.generation.cache import write
from xpu_core_kernels._hf.generation.graph import Graph, Node, Value
from xpu_core_kernels._hf.proof import calls
from xpu_core_kernels._lib.checks import FLOATS
from xpu_core_kernels._lib.device import leaves_matrix_engine_idle
from xpu_core_kernels._ops.attention.append import append_to_cache
from xpu_core_kernels._ops.linears.few_rows import MAX_ROWS, Norm, Projection, Weight4bit, project, project_gated
from xpu_core_kernels._ops.linears.linear_4bit import linear_4bit
from xpu_core_kernels._ops.linears.lora import Adapter, lora_linear
from xpu_core_kernels._ops.norms.rms_norm import rms_norm

_LINEAR = torch._C._nn.linear
_MOST_ROWS_WITHOUT_ENGINE = 4
"""On a GPU whose matrix engine Triton cannot use, more rows are left to PyTorch."""


def fused(graph: Graph) -> Graph:
    rules = (
        (_adapter, {"add"}),
        (_linear, {"linear", "lora_linear", "linear_4bit"}),
        (_gated_unit, {"gated_unit"}),
        (_residual, {"add"}),
        (_shared_input, {"project"}),
        (_norm_before, {"project", "project_gated"}),
        (_rope_before_write, {"write"}),
    )
    rewriter = _Rewriter(graph)
    for rule, names in rules:
        for node in rewriter.nodes:
            if node is not None and node.name in names:
                rule(node, rewriter)
    return graph._replace(nodes=[node for node in rewriter.nodes if node])


class _Rewriter:
    """Answers a rule's questions about a graph, and makes its changes."""

    def __init__(self, graph: Graph) -> None:
        self._result = graph.result
        #: The calls in their order, with None where one was removed.
        self.nodes: list[Node | None] = list(graph.nodes)
        self.places: dict[Node, int] = {}
        self.users: dict[Value, list[Node]] = defaultdict(list)
        self._producers: dict[Value, Node] = {}
        for place, node in enumerate(graph.nodes):
            self._enter(node, place)

    def producer(self, value: Any, *functions: Callable[..., Any] | str) -> Node | None:
        """The call that computes `value`, if it is of one of `functions` and may be moved to a later place."""
        node = self._producers.get(value) if isinstance(value, Value) else None
        if node is None or (node.function not in functions and node.name not in functions):
            return None
        return node if _is_movable(node) else None

    def sole_producer(self, value: Any, *functions: Callable[..., Any] | str) -> Node | None:
        """The same, if `value` has only one use. The call can then be merged into that use."""
        node = self.producer(value, *functions)
        return node if node and len(self.users[value]) == 1 and value is not self._result else None

    def before(self, value: Value, *names: str) -> Value:
        """What `value` was before any calls of these methods."""
        while node := self.producer(value, *names):
            value = node.args[0]
        return value

    def replace(self, old: Node, new: Node, outputs: list[Value] | None = None) -> None:
        """`new` takes the place of `old`, and computes its outputs unless others are given."""
        new.outputs, new.has_effect = old.outputs if outputs is None else outputs, old.has_effect
        self._enter(new, self.places[old])
        self.remove(old)

    def remove(self, node: Node) -> None:
        """Also removes the calls whose results are then unused."""
        place = self.places.pop(node, None)
        if place is None:
            return
        if self.nodes[place] is node:
            self.nodes[place] = None
        for value in node.inputs:
            self.users[value].remove(node)
            source = None if self.users[value] else self._producers.get(value)
            if source and not source.has_effect and not any(map(self._is_used, source.outputs)):
                self.remove(source)

    def _is_used(self, value: Value) -> bool:
        return bool(self.users[value]) or value is self._result

    def _enter(self, node: Node, place: int) -> None:
        self.nodes[place], self.places[node] = node, place
        for value in node.inputs:
            self.users[value].append(node)
        for value in node.outputs:
            self._producers[value] = node


def _is_movable(node: Node) -> bool:
    return not any(value.owner.is_mutated for value in (*node.inputs, *node.outputs))


def _addends(node: Node) -> Iterator[tuple[Value, Value]]:
    """Both orders of the terms, if `node` adds two tensors of one shape and dtype."""
    if node.name == "add" and not node.kwargs and len(node.args) == len(node.inputs) == 2:
        a, b = node.inputs
        if (a.shape, a.dtype) == (b.shape, b.dtype):
            yield from ((a, b), (b, a))


def _are_constants(*values: Value | None) -> bool:
    return all(value is None or (value.tensor is not None and not value.varies) for value in values)


def _tensor(value: Any) -> Any:
    return None if value is None else value.tensor


def _projection(node: Node) -> Projection | None:
    """The layer that `node` applies to its first argument, if `project` computes the same."""
    if node.function not in (_LINEAR, lora_linear, linear_4bit) or node.kwargs:
        return None
    (x, weight, *rest), (y,) = node.args, node.outputs
    if x.dtype != y.dtype or x.dtype not in FLOATS or not 0 < x.shape[:-1].numel() <= MAX_ROWS:
        return None
    if not _are_constants(*node.inputs[1:]):
        return None
    if node.function is linear_4bit:
        return Projection(Weight4bit.of(weight.tensor, rest[0]), _tensor(rest[1]))
    matrix, bias, adapters = weight.tensor, rest[0] if rest else None, rest[1] if rest[1:] else []
    if type(matrix) not in (Tensor, nn.Parameter) or matrix.dtype != x.dtype or matrix.ndim != 2:
        return None
    if x.shape[:-1].numel() > _MOST_ROWS_WITHOUT_ENGINE and leaves_matrix_engine_idle(matrix.device):
        return None
    if matrix.stride(1) != 1 or (bias is not None and bias.shape != matrix.shape[:1]):
        return None
    if len(adapters) > 1 or any(each.dropout for each in adapters):
        return None
    adapter = next((each._replace(down=each.down.tensor, up=each.up.tensor) for each in adapters), None)
    return Projection(matrix, _tensor(bias), adapter)


def _adapter(node: Node, graph: _Rewriter) -> None:
    """`base(x) + up(down(x)) * scale`, which is how PEFT's own code applies LoRA to a quantised layer."""
    for base_term, adapter_term in _addends(node):
        base = graph.producer(graph.before(base_term, "clone"), _LINEAR, linear_4bit)
        scaled = graph.producer(graph.before(adapter_term, "to"), "mul")
        up = scaled and isinstance(scaled.args[1], int | float) and graph.producer(scaled.args[0], _LINEAR)
        down = up and graph.producer(up.args[0], _LINEAR)
        if not (base and scaled and up and down and (layer := _projection(base))):
            continue
        (x, *_), weights = base.args, [*down.inputs[1:], *up.inputs[1:]]
        is_lora = len(weights) == 2 and _are_constants(*weights) and graph.before(down.args[0], "to") is x
        if is_lora and all(each.dtype in FLOATS and len(each.shape) == 2 for each in weights):
            adapter = Adapter(_tensor(weights[0]), _tensor(weights[1]), scaled.args[1], 0.0)
            graph.replace(node, Node.calling(project, x, [layer._replace(adapter=adapter)]))
            return


def _linear(node: Node, graph: _Rewriter) -> None:
    if layer := _projection(node):
        graph.replace(node, Node.calling(project, node.args[0], [layer]))


def _gated_unit(node: Node, graph: _Rewriter) -> None:
    """`activation(gate(x)) * up(x)`, where gate and up may be the halves of one layer."""
    if node.function is not calls.gated_unit:
        return
    factors = [graph.sole_producer(each, project) for each in node.args if each is not None]
    parts = [each for each in factors if each is not None and each.args[0] is (factors[0] or each).args[0]]
    if len(parts) != len(factors):
        return
    layers = [each.args[1][0] for each in parts]
    if len(layers) == 1:
        weight, bias, adapter = layers[0]
        if not isinstance(weight, Tensor) or bias is not None or adapter is not None:
            return
        layers = [Projection(half) for half in weight.chunk(2)]
    if layers[0].weight.shape == layers[1].weight.shape:
        graph.replace(node, Node.calling(project_gated, parts[0].args[0], *layers, node.kwargs["activation"]))


def _residual(node: Node, graph: _Rewriter) -> None:
    for term, residual in _addends(node):
        layer = graph.sole_producer(term, project)
        if layer and not layer.kwargs:  # It has room for one residual, and a parallel block adds two.
            graph.replace(node, Node.calling(project, *layer.args, residual=residual))
            return


def _shared_input(node: Node, graph: _Rewriter) -> None:
    """Several layers with one input, such as those of the queries, keys and values."""
    if node.function is project and not node.kwargs:
        users = graph.users[node.args[0]]
        group = sorted(
            (each for each in users if each.function is project and not each.kwargs), key=graph.places.__getitem__
        )
        if len(group) > 1 and not node.args[0].owner.is_mutated:
            merged = Node.calling(project, node.args[0], [each.args[1][0] for each in group])
            graph.replace(group[0], merged, [each.outputs[0] for each in group])
            for each in group[1:]:
                graph.remove(each)


def _norm_of(value: Value, graph: _Rewriter) -> tuple[Value, Norm | None]:
    """`value` before the RMS norm that makes it, and that norm. Or `value` and None."""
    if node := graph.sole_producer(value, rms_norm):
        x, weight, eps, offset, mode = node.args
        if x.dtype == value.dtype and weight is not None and _are_constants(weight):
            return x, Norm(weight.tensor, eps, offset, mode)
    return value, None


def _norm_before(node: Node, graph: _Rewriter) -> None:
    if node.function in (project, project_gated):
        x, norm = _norm_of(node.args[0], graph)
        if norm is not None:
            graph.replace(node, Node.calling(node.function, x, *node.args[1:], **node.kwargs, norm=norm))


def _rope_before_write(node: Node, graph: _Rewriter) -> None:
    """The norms and the rotation of the queries and keys, and the write to the cache."""
    rope = graph.sole_producer(node.args[0], calls.rope_both) if node.function is write else None
    if rope is None or rope.outputs[1] is not node.args[0]:
        return
    (q, k, cos, sin), rotated_q = rope.args, rope.outputs[0]
    size = rope.kwargs["size"] or q.shape[-1]
    fits = (
        len(q.shape) == len(k.shape) == 4
        and q.shape[2:] == k.shape[2:]
        and cos.shape == sin.shape
        and cos.shape[1:] == (1, 1, size)
        and (q.dtype, k.dtype) == (rotated_q.dtype, node.args[0].dtype)
    )
    if fits and all(graph.places[user] > graph.places[node] for user in graph.users[rotated_q]):
        (q, q_norm), (k, k_norm) = _heads_before_norm(q, graph), _heads_before_norm(k, graph)
        options = {"q_norm": q_norm, "k_norm": k_norm, "interleaved": rope.kwargs["interleaved"]}
        graph.replace(
            node, Node.calling(_rotate_and_write, q, k, *node.args[1:], cos=cos, sin=sin, **options), [rotated_q]
        )
        graph.remove(rope)


def _heads_before_norm(heads: Value, graph: _Rewriter) -> tuple[Value, Norm | None]:
    """Models normalise each head either before or after they swap the dimensions of heads and tokens."""
    swap = graph.sole_producer(heads, "transpose")
    if swap and swap.args[1:] == (1, 2):
        x, norm = _norm_of(swap.args[0], graph)
        if norm is not None:
            return x, norm
    return _norm_of(heads, graph)


def _rotate_and_write(q: Tensor, k: Tensor, *cache: Tensor, cos: Tensor, sin: Tensor, **options: Any) -> Tensor:
    """With one token, `q` and `k` are the same in memory whether their heads or their tokens come first."""
    q, k = (each if each.shape[2] == 1 else each.transpose(1, 2) for each in (q, k))
    return append_to_cache(q, k, *cache, cos=cos[:, 0], sin=sin[:, 0], **options)
