"""Host-side tensor descriptors. Without TMA hardware, Triton expands each into several kernel parameters."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator

from xpu_core._triton.compatibility import unknown_triton

#: The boolean parameters: the descriptor's field, and the expression that reads it. Older Tritons lack these fields.
_FLAGS = {"padding": '.padding == "nan"', "round_f32_to_tf32": ".round_f32_to_tf32"}


def is_descriptor(kind: str) -> bool:
    return kind.startswith("tensordesc")


def expand(kind: str) -> Iterator[tuple[str, str]]:
    """For each parameter in order: the Python suffix that reads its value from the descriptor, and its type."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    found = re.match(r"tensordesc<(\w+)\[([\d, ]+)\]", kind)
    if not found:
        raise unknown_triton(f"it has the new descriptor type {kind}")
    axes = range(found[2].count(",") + 1)
    fields = {field.name for field in dataclasses.fields(TensorDescriptor)}
    strides = [(f".strides[{axis}]", "i64") for axis in axes]
    yield ".base", f"*{found[1]}"
    yield from ((f".shape[{axis}]", "i64") for axis in axes)
    yield from strides
    yield from ((read, "i1") for field, read in _FLAGS.items() if field in fields)
    yield from ((f".shape[{axis}]", "i32") for axis in axes)
    yield from strides
