"""A launch in Triton's interpreter. This changes `triton.language` for good, so it is for a process of its own."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy
import triton.language as tl
from triton.runtime import interpreter

from xpu_core import CheckedKernel
from xpu_core_cpu._checks.interpreter import arithmetic, freedoms, functions, reductions


def interpret(
    checked: CheckedKernel,
    grid: Sequence[int],
    values: Sequence[Any],
    *,
    noise_seed: int | None = None,
    watch: bool = False,
) -> freedoms.Freedoms:
    """`values` are a launcher's. With a seed, each float operation gets a random error of a few units of rounding.

    The result is empty unless `watch` is set.
    """
    functions.take_over_language()
    arithmetic.repair(noise_seed, has_tf32="dpas_tf32" in checked.target.features)
    reductions.replace()
    found = freedoms.watch() if watch else freedoms.Freedoms()
    builder, kernel = interpreter.interpreter_builder, functions.as_python(checked.function)
    arguments = checked.arguments(values, _value).values()
    builder.set_grid_dim(*grid)
    with numpy.errstate(all="ignore"):
        for z, y, x in itertools.product(*map(range, reversed(grid))):
            builder.set_grid_idx(x, y, z)
            kernel(*arguments)
    return found


def _value(kind: str, value: Any) -> Any:
    """One argument, with the type that the compiler gave it. The interpreter's own entry guesses from the value."""
    if not (descriptor := re.match(r"tensordesc<(\w+)", kind)):
        return arithmetic.scalar(kind, value)
    base = arithmetic.scalar(f"*{descriptor[1]}", value.base)
    shape = [arithmetic.scalar("i32", size) for size in value.shape]
    strides = [*(arithmetic.scalar("i64", stride) for stride in value.strides[:-1]), tl.constexpr(1)]
    options = {"padding_option": "nan"} if getattr(value, "padding", None) == "nan" else {}
    return tl.make_tensor_descriptor(base, shape, strides, value.block_shape, **options)
