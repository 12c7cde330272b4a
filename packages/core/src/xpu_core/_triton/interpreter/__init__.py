"""A launch in Triton's interpreter. This changes `triton.language` for good, so it is for a process of its own."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy
import triton.language as tl
from triton.runtime import interpreter

from xpu_core._triton import descriptors
from xpu_core._triton.interpreter import arithmetic, functions, reductions
from xpu_core._triton.source import Source


def interpret(source: Source, grid: Sequence[int], values: Sequence[Any], *, noise_seed: int | None = None) -> None:
    """`values` are a launcher's. With a seed, each float operation gets a random error of a few units of rounding."""
    functions.take_over_language()
    arithmetic.repair(noise_seed)
    reductions.replace()
    builder, kernel = interpreter.interpreter_builder, functions.as_python(source.src.fn)
    arguments = source.signature.nest(values, _value)
    builder.set_grid_dim(*grid)
    with numpy.errstate(all="ignore"):
        for z, y, x in itertools.product(*map(range, reversed(grid))):
            builder.set_grid_idx(x, y, z)
            kernel(*arguments)


def _value(kind: str, values: Sequence[Any]) -> Any:
    """One argument, with the type that the compiler gave it. The interpreter's own entry guesses from the value."""
    if not descriptors.is_descriptor(kind):
        return arithmetic.scalar(kind, values[0])
    fields = list(zip(descriptors.expand(kind), values, strict=True))
    block = [int(size) for size in re.findall(r"\d+", kind.partition("[")[2].partition("]")[0])]
    base, *shape_and_strides = (
        arithmetic.scalar(part, value) for (_, part), value in [fields[0], *fields[-2 * len(block) :]]
    )
    options = {"padding_option": "nan"} if any("nan" in read and value for (read, _), value in fields) else {}
    shape, strides = shape_and_strides[: len(block)], shape_and_strides[len(block) : -1]
    return tl.make_tensor_descriptor(base, shape, [*strides, tl.constexpr(1)], block, **options)
