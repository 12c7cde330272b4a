"""Seeded kernels, each with its twin in NumPy, which runs one statement after another.

Under branches and loops they have reductions, scans, dots, atomics, casts, masked divisions, tensors in two layouts,
and accesses in place through two arguments that may overlap. Every value is a whole number, and floats are kept small,
so any order of a sum gives the same bits.
"""

import itertools
import random
import runpy

import ml_dtypes
import numpy
import torch

import xpu_core
from support.stand_ins import StandInCompiler

_INTEGERS = ("int8", "uint8", "int16", "int32", "uint32", "int64")
#: The largest tile whose sums are exact.
_FLOATS = {"bfloat16": 128, "float16": 1024, "float32": 2048, "float64": 2048}
_NARROW = {"float16": "float16", "bfloat16": "bfloat16", "float8e4nv": "float8_e4m3fn", "float8e5": "float8_e5m2"}
_HEAD = """
def wrap(x):
    return {wrap}

{decorator}
def kernel(X, W, D, OUT, TOTALS, COUNTS, S, T, rows, width):
    r, c = arange(0, {rows})[:, None], arange(0, {columns})[None, :]
    at = r * {columns} + c
    across = r + c * {rows}
    COUNTS = COUNTS + program_id(0) * {rows}
    S, T = S + program_id(0) * {state}, T + program_id(0) * {state}
    inside = at < width
    OUT = OUT + program_id(0) * width
    a = load(X + program_id(0) + at, inside, 0)
    b = load(X + width + at, inside, 1)
    s = wrap(load(X) * 0)
"""
_TRITON = """
import triton
from triton.language import *
from triton.language import atomic_add, atomic_max, atomic_xor, cast, max, min, sum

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


def _atomic(ufunc):
    def update(pointer, values, mask):
        before = pointer.memory[pointer.offsets]
        ufunc.at(pointer.memory, pointer.offsets[mask], values[mask])
        return before

    return update


def _cast(values, dtype):
    """The twin holds every value as an int64."""
    kind = getattr(ml_dtypes, _NARROW.get(dtype, ""), dtype)
    return numpy.asarray(values).astype("float64" if dtype in _NARROW else "int64").astype(kind).astype("int64")


_NUMPY = {
    **{name: name for name in (*_INTEGERS, *_FLOATS, *_NARROW)},
    "arange": numpy.arange,
    "load": lambda pointer, mask=True, other=0: numpy.where(mask, pointer.memory[pointer.offsets], other),
    "store": _store,
    "where": numpy.where,
    "cast": _cast,
    "static_range": range,
    "sum": numpy.sum,
    "max": numpy.max,
    "min": numpy.min,
    "cumsum": numpy.cumsum,
    "xor_sum": numpy.bitwise_xor.reduce,
    "dot": numpy.matmul,
    "atomic_add": _atomic(numpy.add),
    "atomic_max": _atomic(numpy.maximum),
    "atomic_xor": _atomic(numpy.bitwise_xor),
}


class _Writer:
    def __init__(self, rng):
        self.rng, self.dtype = rng, rng.choice((*_INTEGERS, *_FLOATS, "int32", "float32"))
        shapes = [(rows, columns) for rows in (1, 2, 4, 16) for columns in (2, 8, 16, 32, 128)] + [(16, 16)] * 3
        self.rows, self.columns = rng.choice([s for s in shapes if s[0] * s[1] <= _FLOATS.get(self.dtype, 2048)])
        self.size, self.loops = self.rows * self.columns, itertools.count()
        # `fit` leaves the warps alone where a kernel reads back through the argument that it stores to.
        self.read = rng.choice(("S", "S", "ST"))
        self.atomic = rng.choice(("atomic_add", "atomic_max", "atomic_xor"))  # one kind, so that their order is free

    def source(self, decorator):
        wrap = (
            f"cast((cast(x, int32) & 1023) % 3 - 1, {self.dtype})"
            if self.dtype in _FLOATS
            else f"cast(x, {self.dtype})"
        )
        head = _HEAD.format(wrap=wrap, decorator=decorator, rows=self.rows, columns=self.columns, state=2 * self.size)
        return head + "".join(f"    {line}\n" for line in self.body)

    def write(self):
        self.body = [*self._block(2, True), "if rows > 0:", "    store(OUT + at, wrap(a * 5 + b * 2 + s), inside)"]

    def _statement(self):
        rng, dtype = self.rng, self.dtype
        (to, other), axis = rng.sample("ab", 2), rng.randrange(2)
        reduction = rng.choice(("sum", "max", "min", "xor_sum")[: 3 if dtype in _FLOATS else 4])
        choices = [
            f"s = wrap(s + {rng.choice(('sum', 'max', 'min'))}({to}))",
            f"s = wrap(s + sum(load(X + {rng.randrange(3)} * width + at, inside, 0)))",
            f"{to} = wrap({to} + {reduction}({other}, {axis})[{'None, :' if axis == 0 else ':, None'}])",
            f"{to} = wrap({to} + cumsum({other}, {axis}))",
            f"{to} = wrap(where({other} > s, {to} * 3, {other}) + s)",
            f"{self.atomic}(TOTALS + at % 7, cast({to}, int32) & 255, inside)",
        ]
        pointer, spread = rng.choice(self.read), rng.choice(("r", "c", "r * 0"))
        places = rng.choice(("at", "across", f"({self.size - 1} - at)", "(at ^ 1)"))
        wide, narrow, whole = rng.choice(("int32", "int64")), rng.choice(list(_NARROW)), f"(cast({other}, int32) & 7)"
        rounded = (
            f"cast(cast(cast({whole} * 37 + {4097 if narrow.endswith('16') else 181}, float32), {narrow}), float32)"
        )
        divided = f"cast({whole} * 9, {wide}) {rng.choice(('//', '%'))} cast(load(D + at, inside), {wide})"
        choices += [
            f"{to} = wrap({to} + load({pointer} + {places}, inside, 0))",
            f"{to} = wrap({to} + load({pointer} + {spread}))",
            f"store(T + {places}, {to}, inside)",
            f"store(T + {places}, wrap(load({pointer} + at) + {other}), inside)",
            f"{to} = wrap({to} + load({pointer} + c)); store(T + c, wrap(sum({other}, 0)[None, :]), c >= 0)",
            f"{to} = wrap(wrap(sum(load(X + across), 1)[:, None] + {to}) + sum({other}, 1)[:, None])",
            f"{to} = wrap(cast({rounded}, int32) // {rng.choice((1, 7))})",
            f"{to} = wrap(where(inside, {divided}, 1))",
            f"{to} = wrap(cast({to}, int32) + atomic_add(COUNTS + r, r * 0 + 1, r >= 0))",
        ]
        if self.rows == 16 and self.columns in (16, 32):
            kind = rng.choice(("float16", "bfloat16", "float32", "int8")[: 3 + (self.columns == 32)])
            square = f"arange(0, {self.columns})[:, None] * {self.columns} + arange(0, {self.columns})[None, :]"
            product = f"dot(cast(cast({other}, int32) & 3, {kind}), cast(load(W + ({square})), {kind}))"
            choices += [f"{to} = wrap(cast({product}, int32))"] * 3
        return rng.choice(choices)

    def _block(self, depth, may_return):
        rng = self.rng
        for _ in range(rng.randint(1, 2 + depth)):
            kind = rng.randrange(9) if depth else 0
            if kind < 4:
                yield self._statement()
            elif kind == 4 and may_return:
                yield from (f"if rows == {rng.randrange(6)}:", "    store(OUT + at, a, inside)", "    return")
            elif kind == 5:
                turn = f"turn{depth}_{rng.randrange(10**6)}"
                yield from (f"{turn} = rows * 1", f"while {turn} > 1:", f"    {turn} = {turn} - 2")
                yield from self._indented(depth)
            elif rng.random() < 0.5:
                turn = f"i{next(self.loops)}"  # Triton refuses a name that was a constant in an earlier loop
                yield rng.choice((f"for {turn} in range(rows):", f"for {turn} in static_range(2):"))
                yield from self._indented(depth)
            else:
                yield rng.choice(
                    (f"if rows > {rng.randrange(4)}:", f"if (cast(s, int32) & {rng.choice((1, 2))}) == 0:")
                )
                yield from self._indented(depth)
                if rng.random() < 0.4:
                    yield from ("else:", *self._indented(depth))

    def _indented(self, depth):
        return [f"    {line}" for line in self._block(depth - 1, False)]


def check(seed, folder, **fixed):
    """Under the active runtime."""
    rng, values = random.Random(seed), numpy.random.default_rng(seed)
    (writer := _Writer(rng)).write()
    (path := folder / f"kernel_{seed}.py").write_text(_TRITON + writer.source("@triton.jit"))
    kernel, twin = runpy.run_path(str(path))["kernel"], dict(_NUMPY)
    exec(writer.source(""), twin)

    size, dtype, programs = writer.size, getattr(torch, writer.dtype), rng.choice((1, 3))
    options = {"num_warps": rng.choice((1, 1, 2, 4, 8, 16)), "warp_size": rng.choice((16, 32))} | fixed
    largest, width = 1 if writer.dtype in _FLOATS else 99, size - rng.choice((0, size // 3))
    x, state = _cast(values.integers(-largest, largest + 1, (2, 12 * size)), writer.dtype)
    inputs = [x, values.integers(-2, 3, writer.columns**2), values.integers(1, 9, size)]
    types = [dtype, torch.int32, torch.int64, dtype, torch.int32, torch.int32, dtype]
    for rows, shift in ((2, 6 * size), (3, 0), (5, size // 2)):  # T lies apart from S, on it, and across it
        blanks = [numpy.zeros(count, "int64") for count in (programs * size, 7, programs * writer.rows)]
        arrays = [*inputs, *blanks, state.copy()]
        tensors = [torch.tensor(array).to(kind) for array, kind in zip(arrays, types, strict=True)]
        kernel[(programs,)](*tensors, tensors[-1][shift:], rows, width, **options)
        for program in range(programs):
            twin["program_id"] = lambda axis, program=program: program
            with numpy.errstate(over="ignore", divide="ignore"):
                twin["kernel"](*map(_Pointer, arrays), _Pointer(arrays[-1], shift), rows, width)
        is_right = all((ours.long().numpy() == theirs).all() for ours, theirs in zip(tensors, arrays, strict=True))
        assert is_right, f"seed {seed}, {options}, rows={rows}, width={width}:\n{writer.source('')}"


def check_under_fit(seed, folder):
    """Intel's compiler finds no spill in kernels so small, so a stand-in reports one up to some number of warps."""
    enough = random.Random(seed).choice((4, 8, 32))
    spilling = StandInCompiler(lambda program, mode: 65536 // program.num_warps * (program.num_warps < enough))
    with xpu_core.activate(device="cpu", target="bmg", policy="fit", plugins=[spilling], cache_dir=folder / "cache"):
        check(seed, folder)
