"""Writes kernels of random statements under random branches and loops.

They have reductions, scans, dots, atomics, casts, masked divisions, tensors in two layouts, and accesses in place
through two arguments that may overlap. Every value is a whole number, and floats are kept small, so any order of a sum
gives the same bits.
"""

import itertools

from cpu.generated.twin import FLOATS, INTEGERS, NARROW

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


class Writer:
    def __init__(self, rng):
        self.rng, self.dtype = rng, rng.choice((*INTEGERS, *FLOATS, "int32", "float32"))
        shapes = [(rows, columns) for rows in (1, 2, 4, 16) for columns in (2, 8, 16, 32, 128)] + [(16, 16)] * 3
        self.rows, self.columns = rng.choice([s for s in shapes if s[0] * s[1] <= FLOATS.get(self.dtype, 2048)])
        self.size, self.loops = self.rows * self.columns, itertools.count()
        # `fit` leaves the warps alone where a kernel reads back through the argument that it stores to.
        self.read = rng.choice(("S", "S", "ST"))
        self.atomic = rng.choice(("atomic_add", "atomic_max", "atomic_xor"))  # one kind, so that their order is free

    def source(self, decorator):
        wrap = (
            f"cast((cast(x, int32) & 1023) % 3 - 1, {self.dtype})" if self.dtype in FLOATS else f"cast(x, {self.dtype})"
        )
        head = _HEAD.format(wrap=wrap, decorator=decorator, rows=self.rows, columns=self.columns, state=2 * self.size)
        return head + "".join(f"    {line}\n" for line in self.body)

    def write(self):
        self.body = [*self._block(2, True), "if rows > 0:", "    store(OUT + at, wrap(a * 5 + b * 2 + s), inside)"]

    def _statement(self):
        rng, dtype = self.rng, self.dtype
        (to, other), axis = rng.sample("ab", 2), rng.randrange(2)
        reduction = rng.choice(("sum", "max", "min", "xor_sum")[: 3 if dtype in FLOATS else 4])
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
        wide, narrow, whole = rng.choice(("int32", "int64")), rng.choice(list(NARROW)), f"(cast({other}, int32) & 7)"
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
