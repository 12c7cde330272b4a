"""Replaces a compiled graph under `build_only`: it computes nothing, and returns zeros of the right shapes."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_UNKNOWN_SIZE = 2  # for data-dependent sizes; Dynamo would recompile for 0 or 1


def dry_run(graph: torch.fx.GraphModule) -> Callable[[list[Any]], list[Any]]:
    """A stand-in for the compiled graph. Make it before Inductor rewrites `graph`."""
    inputs = [node.meta.get("val") for node in graph.graph.find_nodes(op="placeholder")]
    (last,) = graph.graph.find_nodes(op="output")
    outputs = [item.meta.get("val") if isinstance(item, torch.fx.Node) else item for item in last.args[0]]

    def run(arguments: list[Any]) -> list[Any]:
        symbols = _bind(inputs, arguments)
        arguments.clear()
        return [_blank(output, symbols) for output in outputs]

    return run


def _bind(inputs: Sequence[Any], arguments: Sequence[Any]) -> dict[Any, Any]:
    """The value of each symbolic size, read from the real arguments."""
    pairs: list[tuple[Any, Any]] = []
    for traced, real in zip(inputs, arguments, strict=True):
        if isinstance(traced, torch.Tensor) and isinstance(real, torch.Tensor):
            pairs += zip((*traced.shape, *traced.stride()), (*real.shape, *real.stride()), strict=True)
        else:
            pairs.append((traced, real))
    return {traced.node.expr: real for traced, real in pairs if isinstance(traced, _SYMBOLIC)}


def _evaluate(value: Any, symbols: Mapping[Any, Any]) -> Any:
    if not isinstance(value, _SYMBOLIC):
        return value
    expression = value.node.expr
    return value.node.pytype(expression.xreplace(dict.fromkeys(expression.free_symbols, _UNKNOWN_SIZE) | dict(symbols)))


def _blank(traced: Any, symbols: Mapping[Any, Any]) -> Any:
    if not isinstance(traced, torch.Tensor):
        return _evaluate(traced, symbols)
    shape, strides = ([_evaluate(item, symbols) for item in items] for items in (traced.shape, traced.stride()))
    count = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    if traced.device.type == "cpu":
        # Anonymous pages use no memory until they are written.
        pages = mmap.mmap(-1, count * traced.dtype.itemsize, flags=mmap.MAP_PRIVATE)
        storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    else:
        storage = torch.zeros(count, dtype=traced.dtype, device=traced.device).untyped_storage()
    return torch.empty(0, dtype=traced.dtype, device=traced.device).set_(storage, 0, shape, strides)
