"""Host-side tensor descriptors. Without TMA hardware, Triton expands each into several kernel parameters."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any

from xpu_core._triton.compatibility import unknown_triton

#: The boolean parameters: the descriptor's field, and the expression that reads it. Older Tritons lack these fields.
_FLAGS = {"padding": '.padding == "nan"', "round_f32_to_tf32": ".round_f32_to_tf32"}


def is_descriptor(kind: str) -> bool:
    return kind.startswith("tensordesc")


def expand(kind: str) -> Iterator[tuple[str, str]]:
    """For each parameter in order: the Python suffix that reads its value from the descriptor, and its type."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    element, block = _parse(kind)
    axes = range(len(block))
    fields = {field.name for field in dataclasses.fields(TensorDescriptor)}
    strides = [(f".strides[{axis}]", "i64") for axis in axes]
    yield ".base", f"*{element}"
    yield from ((f".shape[{axis}]", "i64") for axis in axes)
    yield from strides
    yield from ((read, "i1") for field, read in _FLAGS.items() if field in fields)
    yield from ((f".shape[{axis}]", "i32") for axis in axes)
    yield from strides


def rebuild(kind: str, values: Sequence[Any]) -> Any:
    """The descriptor from the values of its parameters."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    read, (_, block) = dict(zip((field for field, _ in expand(kind)), values, strict=True)), _parse(kind)
    shape, strides = ([read[f".{name}[{axis}]"] for axis in range(len(block))] for name in ("shape", "strides"))
    flags = {field: "nan" if field == "padding" else True for field, python in _FLAGS.items() if read.get(python)}
    return TensorDescriptor(read[".base"], shape, strides, block, **flags)


def _parse(kind: str) -> tuple[str, list[int]]:
    """The element type and the block's shape."""
    if not (found := re.match(r"tensordesc<(\w+)\[([\d, ]+)\]", kind)):
        raise unknown_triton(f"it has the new descriptor type {kind}")
    return found[1], [int(size) for size in found[2].split(",")]
