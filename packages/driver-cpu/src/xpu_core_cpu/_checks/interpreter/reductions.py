"""Reductions and scans that combine whole blocks at a time.

The interpreter calls a combining function once for each element, which takes minutes, and its short cuts for sums and
maxima treat NaN and narrow types unlike the compiler.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy
import triton.language as tl

from xpu_core_cpu._checks.interpreter.arithmetic import block, data_of


def replace() -> None:
    tl.reduce = tl.core.reduce = _reduce
    tl.associative_scan = tl.core.associative_scan = _scan
    tl.tensor.reduce, tl.tensor.associative_scan = _reduce, _scan


def _combine(function: Any, dtypes: Sequence[Any], left: Sequence[Any], right: Sequence[Any]) -> list[Any]:
    def call(operands: Sequence[Any]) -> list[Any]:
        results = function(*(block(data, dtype) for data, dtype in zip(operands, [*dtypes, *dtypes], strict=True)))
        results = [results] if len(dtypes) == 1 and isinstance(results, tl.tensor) else results
        return [numpy.broadcast_to(data_of(result), operands[0].shape) for result in results]

    shape, flat = left[0].shape, [data.reshape(-1) for data in (*left, *right)]
    size = len(flat[0])
    try:  # a block's size must be a power of two
        results = call([numpy.resize(data, 1 << (size - 1).bit_length()) for data in flat])
    except ValueError:  # the function branches on a value, so it takes one at a time
        results = list(
            map(numpy.array, zip(*(call([data[at, ...] for data in flat]) for at in range(size)), strict=True))
        )
    return [data[:size].reshape(shape) for data in results]


def _unpack(given: Any, axis: Any) -> tuple[list[Any], list[Any]]:
    """The dtypes, and the arrays with the axis first."""
    tensors = [given] if isinstance(given, tl.tensor) else list(given)
    arrays = [data_of(tensor) for tensor in tensors]
    arrays = [data.reshape(-1) if axis is None else numpy.moveaxis(data, axis, 0) for data in arrays]
    return [tensor.dtype for tensor in tensors], arrays


def _pack(given: Any, dtypes: Sequence[Any], arrays: Sequence[Any]) -> Any:
    tensors = tuple(block(data, dtype) for data, dtype in zip(arrays, dtypes, strict=True))
    return tensors[0] if isinstance(given, tl.tensor) else tensors


def _reduce(input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False, **compiler: Any) -> Any:
    axis = getattr(axis, "value", axis)
    dtypes, arrays = _unpack(input, axis)
    while len(arrays[0]) > 1:
        arrays = _combine(combine_fn, dtypes, [data[::2] for data in arrays], [data[1::2] for data in arrays])
    arrays = [data[0, ...] for data in arrays]
    if keep_dims:
        rank = len((input if isinstance(input, tl.tensor) else input[0]).shape)
        arrays = [numpy.expand_dims(data, tuple(range(rank)) if axis is None else axis) for data in arrays]
    return _pack(input, dtypes, arrays)


def is_commutative(input: Any, axis: Any, combine_fn: Any, *rest: Any, **options: Any) -> bool:
    """Whether a reduction's function gives the same for neighbours in either order, apart from rounding."""
    dtypes, arrays = _unpack(input, getattr(axis, "value", axis))
    if len(arrays[0]) < 2:
        return True
    even, odd = ([data[first::2] for data in arrays] for first in (0, 1))
    pairs = zip(_combine(combine_fn, dtypes, even, odd), _combine(combine_fn, dtypes, odd, even), strict=True)
    return all(
        numpy.allclose(one.astype(float), other.astype(float), rtol=1e-2, equal_nan=True) for one, other in pairs
    )


def _scan(input: Any, axis: Any, combine_fn: Any, reverse: Any = False, **compiler: Any) -> Any:
    axis, order = getattr(axis, "value", axis), slice(None, None, -1 if reverse else 1)
    dtypes, arrays = _unpack(input, axis)
    arrays, combine = [data[order].copy() for data in arrays], functools.partial(_combine, combine_fn, dtypes)
    for step in (1 << power for power in range(len(arrays[0]).bit_length() - 1)):
        combined = combine([data[:-step] for data in arrays], [data[step:] for data in arrays])
        for data, values in zip(arrays, combined, strict=True):
            data[step:] = values
    return _pack(input, dtypes, [numpy.moveaxis(data[order], 0, axis) for data in arrays])
