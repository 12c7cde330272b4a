"""Seeded graphs, each compiled and held against eager PyTorch, both its results and what it leaves in its inputs.

They update their inputs in place, through views and aliases, and have reductions, scans, scatters, casts and integer
divisions in every dtype. Every value is a small whole number, so any order of a sum gives the same bits.
"""

import random

import torch

_DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float32 float64".split()  # noqa: SIM905
_SHAPES = [(16, 4096), (64, 64), (5, 50), (3, 1000), (300, 7), (32, 32), (1, 129), (8, 600)]
_TILES = ("x", "y", "a", "b")
_HEAD = """
def graph(x, y, row, column, total, index):
    def whole(v):
        return v.to(torch.{integer})

    def wrap(v):
        return (whole(v) % 5).to(x.dtype)

    a, b = wrap(whole(x) * 2), wrap(whole(y) + 1)
"""


def _value(rng, shape):
    """An expression for integers that broadcast to the tile."""
    one, other = (f"whole({name})" for name in rng.sample(_TILES, 2))
    axis, narrow = rng.randrange(2), rng.choice(("bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"))
    divisor = rng.choice((other, "whole(column)", "whole(row)[:, None]"))
    return rng.choice(
        [
            f"{one} + whole(row)[:, None]",
            f"{one} * whole(column) + whole(total)",
            f"{one} + {other}.{rng.choice(('sum', 'amax'))}({axis}, True)",
            f"{one} + {other}.sum(1, True) + whole(row)[:, None]",
            f"{one} + {other}.sum()",
            f"{one}.cumsum({axis})",
            f"{one} + {other}.{rng.choice((f'flip({axis})', f'roll(1, {axis})', '[:1]', '[:, :1]'))}".replace(
                ".[", "["
            ),
            f"{one} + {other}.t()" if shape[0] == shape[1] else f"{one} + {other}.t().reshape({shape})",
            f"({one} * 7 - 9) {rng.choice(('%', '//'))} ({divisor} + 1)",
            f"torch.div({one} * 7 - 9, -1 - {divisor}, rounding_mode='trunc')",
            f"torch.fmod({one} * 7, index.abs() + 1)",
            f"({one} % 5 * 37 + 181).float().to(torch.{narrow}).float()"
            if "8" in narrow
            else f"{one}.to(torch.{narrow})",
            f"{one}[:, index]",
            f"torch.zeros_like(x).scatter_add(1, index.expand_as(x), wrap({one} % 2))",
        ]
    )


def _statement(rng, shape):
    value, update = _value(rng, shape), rng.choice(("add_", "copy_"))
    view = rng.choice(("", "", "[:, ::2]", "[0]", "[:, -1]", ".t()"))
    state, spread, axis = rng.choice((("row", "[:, None]", 1), ("row", "[:, None]", 1), ("column", "", 0)))
    to, tile = rng.choice("ab"), f"whole({rng.choice(_TILES)})"
    read = f"{to} = wrap({tile} + {tile}.sum({axis}, True) + whole({state}){spread})"
    return rng.choice(
        [
            *[f"{read}; {state}.add_(True)", f"{state}.add_(wrap({tile}.sum({axis}))); {read}"] * 2,
            *[f"{to} = wrap({value})"] * 3,
            f"{rng.choice(_TILES)}{view}.{update}(wrap({value}){view})",
            f"row.{update}(wrap(whole({value}).sum(1)))",
            f"column.{update}(wrap(whole({value}).sum(0)))",
            f"total.{update}(wrap(whole({value}).sum()))",
            f"{rng.choice(('row', 'column', 'total'))}.add_(True)",
        ]
    )


def _inputs(seed, shape, dtype, sharing):
    generator = torch.Generator().manual_seed(seed)
    x, y, row, column, total = (
        torch.randint(5, size, generator=generator).to(dtype) for size in (shape, shape, shape[:1], shape[1:], ())
    )
    y = {"same": x, "transposed": y.t().contiguous().t()}.get(sharing, y)
    row, column = x[:, 0] if sharing == "row" else row, y[-1] if sharing == "column" else column
    return x, y, row, column, total, torch.randperm(shape[1], generator=generator) // 2


def check(seed):
    """Under the active runtime."""
    rng = random.Random(seed)
    shape, dtype = rng.choice(_SHAPES), getattr(torch, rng.choice(_DTYPES))
    sharing = rng.choice((None, None, None, "same", "transposed", "row", "column"))
    body = [*(_statement(rng, shape) for _ in range(rng.randint(1, 4))), "return a, b"]
    source = _HEAD.format(integer=rng.choice(("int32", "int64"))) + "".join(f"    {line}\n" for line in body)
    exec(source, scope := {"torch": torch, "__name__": __name__})
    outcomes = []
    for graph in (scope["graph"], torch.compile(scope["graph"], fullgraph=True, dynamic=rng.random() < 0.15)):
        inputs = _inputs(seed, shape, dtype, sharing)
        outcomes.append((*graph(*inputs), *inputs))
    wrong = [place for place, pair in enumerate(zip(*outcomes, strict=True)) if not torch.equal(*pair)]
    assert not wrong, f"seed {seed}, {shape}, {dtype}, sharing {sharing}:\n{source}"
