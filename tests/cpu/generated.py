"""Seeded kernels that put reductions and scans under branches and loops, each with its twin in NumPy.

Their arithmetic is on integers, so any order of a sum gives the same bits.
"""

import random
import runpy

import numpy
import torch

_HEAD = """
def kernel(X, OUT, rows, width):
    at = arange(0, {rows})[:, None] * {columns} + arange(0, {columns})[None, :]
    inside = at < width
    a = load(X + at, inside, 0)
    b = load(X + width + at, inside, 1)
    s = load(X) * 0
"""
_TRITON = """
import triton
from triton.language import arange, load, store, where, static_range, sum, max, min, cumsum, xor_sum

@triton.jit"""


class _Pointer:
    """What `X + offsets` is to the twin."""

    __array_ufunc__ = None

    def __init__(self, memory, offsets=0):
        self.memory, self.offsets = memory, offsets

    def __add__(self, offsets):
        return _Pointer(self.memory, self.offsets + offsets)


def _store(pointer, values, mask):
    pointer.memory[pointer.offsets[mask]] = values[mask]


_NUMPY = {
    "arange": numpy.arange,
    "load": lambda pointer, mask=True, other=0: numpy.where(mask, pointer.memory[pointer.offsets], other),
    "store": _store,
    "where": numpy.where,
    "static_range": range,
    "sum": lambda values, axis=None: values.sum(axis, values.dtype),
    "max": numpy.max,
    "min": numpy.min,
    "cumsum": lambda values, axis: values.cumsum(axis, values.dtype),
    "xor_sum": numpy.bitwise_xor.reduce,
}


def _statements(rng, depth, may_return):
    for _ in range(rng.randint(1, 3)):
        to, other = rng.sample("ab", 2)
        reduction, axis = rng.choice(("sum", "max", "min", "xor_sum")), rng.randrange(2)
        simple = (
            f"s += {rng.choice(('sum', 'max', 'min'))}({to})",
            f"s += sum(load(X + {rng.randrange(3)} * width + at, inside, 0))",
            f"{to} += {reduction}({other}, {axis})[{'None, :' if axis == 0 else ':, None'}]",
            f"{to} += cumsum({other}, {axis})",
            f"{to} = where({other} > s, {to} * 3, {other}) + s",
        )
        kind = rng.randrange(8) if depth else 0
        if kind < 4:
            yield rng.choice(simple)
        elif kind == 4 and may_return:
            yield from (f"if rows == {rng.randrange(6)}:", "    store(OUT + at, a, inside)", "    return")
        else:
            is_branch = rng.random() < 0.5
            branches = (f"if rows > {rng.randrange(4)}:", f"if (s & {1 << rng.randrange(3)}) == 0:")
            loops = (f"for i{depth} in range(rows):", f"for i{depth} in static_range(2):")
            yield rng.choice(branches if is_branch else loops)
            yield from (f"    {line}" for line in _statements(rng, depth - 1, False))
            if is_branch and rng.random() < 0.4:
                yield "else:"
                yield from (f"    {line}" for line in _statements(rng, depth - 1, False))


def check(seed, folder):
    rng = random.Random(seed)
    shape = {"rows": rng.choice((1, 2, 4, 16)), "columns": rng.choice((2, 8, 32, 128))}
    body = [*_statements(rng, 2, True), "if rows > 0:", "    store(OUT + at, a * 5 + b + s, inside)"]
    source = _HEAD.format(**shape) + "".join(f"    {line}\n" for line in body)
    (path := folder / f"kernel_{seed}.py").write_text(_TRITON + source)
    kernel, twin = runpy.run_path(str(path))["kernel"], dict(_NUMPY)
    exec(source, twin)

    size, dtype = shape["rows"] * shape["columns"], rng.choice((numpy.int32, numpy.int64))
    options = {"num_warps": rng.choice((1, 2, 4, 8)), "warp_size": rng.choice((16, 32))}
    x, width = numpy.random.default_rng(seed).integers(-99, 99, 4 * size, dtype), size - rng.choice((0, size // 3))
    for rows in (2, 3, 5):
        out, expected = numpy.zeros((2, size), dtype)
        kernel[(1,)](torch.from_numpy(x), torch.from_numpy(out), rows, width, **options)
        with numpy.errstate(over="ignore"):
            twin["kernel"](_Pointer(x), _Pointer(expected), rows, width)
        assert (out == expected).all(), f"seed {seed}, {options}, rows={rows}, width={width}:\n{source}"
