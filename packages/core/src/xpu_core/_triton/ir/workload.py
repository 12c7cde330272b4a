"""Counts the work of one program by walking its Triton IR, with calls followed and loops' bounds worked out."""

from __future__ import annotations

import itertools
import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xpu_core._model.configs import Access, Product, Reduction, Workload
from xpu_core._triton.ir.parser import VALUE, Block, Operation, UnreadableError, functions_of, parse

#: Stands for a size that only the running kernel knows.
_UNKNOWN_SIZE = 1024
_MAX_TURNS = 1 << 24
_TILE = re.compile(r"tensor(?:desc)?<((?:\d+x)+)(!tt\.ptr<)?([a-z]+)(\d+)")
_ACCESSES = re.compile(r"tt\.(descriptor_|experimental_descriptor_)?(load|store|atomic_rmw|atomic_cas)")
#: These rearrange or describe a value, and hold no data of their own.
_VIEWS = ("tt.broadcast", "tt.splat", "tt.expand_dims", "tt.reshape", "tt.trans", "tt.addptr")
_CASTS = ("arith.extsi", "arith.extui", "arith.trunci", "arith.bitcast", "arith.index_cast")
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.divsi": lambda a, b: a // (b or 1),
    "arith.remsi": lambda a, b: a % (b or 1),
    "arith.minsi": min,
    "arith.maxsi": max,
}


@dataclass(frozen=True)
class _Tile:
    shape: tuple[int, ...]
    item_bytes: int
    is_float: bool
    is_pointers: bool

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes


@dataclass(eq=False)
class _Value:
    #: Of an integer that is known.
    number: int | None = None
    tile: _Tile | None = None
    #: Whether it comes from memory or is carried by a loop. The compiler recomputes indices and masks.
    is_data: bool = False
    first_step: int = 0
    last_step: int = 0


def workload_of(ttir: str, arguments: Sequence[object] = (), grid: Sequence[int] = (1, 1, 1)) -> Workload:
    """Of the program in the middle of the grid. Raises `UnreadableError`."""
    functions = functions_of(parse(ttir))
    walk = _Walk(functions, grid)
    try:
        kernel = next((each for each in functions if " public " in each.text), functions[0])
        count = len(kernel.regions[0][0].arguments)
        known = arguments if len(arguments) == count else [None] * count  # a descriptor becomes several parameters
        walk.call(kernel, [_Value(value if isinstance(value, int) else None) for value in known], 1)
    except (LookupError, ValueError, RecursionError) as error:
        raise UnreadableError(f"an operation in a new form ({error!r})") from None
    return walk.result()


def _symbol(operation: Operation) -> str:
    return found[1] if (found := re.search(r'@("[^"]*"|[^\s(]+)', operation.text)) else ""


def _tiles(text: str) -> list[_Tile]:
    return [
        _Tile(tuple(map(int, shape.split("x")[:-1])), max(int(bits) // 8, 1), kind != "i", bool(pointer))
        for shape, pointer, kind, bits in _TILE.findall(text)
    ]


class _Walk:
    def __init__(self, functions: Sequence[Operation], grid: Sequence[int]) -> None:
        self._functions, self._grid = {_symbol(each): each for each in functions}, grid
        self._products: list[Product] = []
        self._accesses: list[Access] = []
        self._reductions: list[Reduction] = []
        self._float_operations = self._turns = 0.0
        self._step = 0
        self._data: list[_Value] = []
        #: The steps of products and reductions. The native compiler cannot move element-wise work past those.
        self._fences: list[int] = []

    def result(self) -> Workload:
        changes = [0] * (self._step + 2)
        for value in self._data:
            changes[value.first_step + 1] += value.tile.size_bytes if value.tile else 0
            changes[value.last_step + 1] -= value.tile.size_bytes if value.tile else 0
        held_bytes = list(itertools.accumulate(changes))
        return Workload(
            products=tuple(self._products),
            accesses=tuple(self._accesses),
            reductions=tuple(self._reductions),
            float_operations=self._float_operations,
            turns=self._turns,
            live_bytes=max((held_bytes[step] for step in self._fences), default=0),
        )

    def call(self, function: Operation, arguments: Sequence[_Value], count: float) -> list[_Value]:
        return self._region(function.regions[0], arguments, {}, count)

    def _region(
        self, blocks: Sequence[Block], arguments: Sequence[_Value], outer: dict[str, _Value], count: float
    ) -> list[_Value]:
        """What it first yields or returns."""
        scope = outer | dict(zip(blocks[0].arguments, arguments, strict=False))
        given: list[_Value] = []
        for operation in (each for block in blocks for each in block.operations):
            self._step += 1
            operands = [scope.get(name) or _Value() for name in operation.operands]
            for value in operands:
                value.last_step = self._step
            if operation.name in ("tt.return", "scf.yield"):
                given = given or operands
            else:
                scope.update(zip(operation.results, self._operation(operation, operands, scope, count), strict=False))
        return given

    def _operation(self, op: Operation, operands: list[_Value], scope: dict[str, _Value], count: float) -> list[_Value]:
        if op.name == "tt.call":
            return self.call(self._functions[_symbol(op)], operands, count) if _symbol(op) in self._functions else []
        if op.name in ("scf.for", "scf.while"):
            return self._loop(op, scope, count)
        if op.name == "scf.if":
            arms = [self._region(region, (), scope, count) for region in op.regions]
            return arms[0]
        tiles = _tiles(op.text)
        tile = tiles[-1] if tiles else None
        if op.name == "tt.dot" and len(tiles) >= 3:
            self._product(op, tiles[0], tiles[-1], count)
        elif op.name in ("tt.reduce", "tt.scan") and tiles:
            axis = re.search(r"axis = (\d+)", op.text)
            length = tiles[0].shape[int(axis[1]) if axis else -1]
            self._reductions.append(Reduction(math.prod(tiles[0].shape) // length, length, count))
            self._fences.append(self._step)
            tile = _last(_tiles(op.text.rpartition("->")[2]))
        elif _ACCESSES.fullmatch(op.name) and tile:
            is_block = "!tt.ptr<tensor" in op.text or "descriptor" in op.name
            self._accesses.append(Access(tile.size_bytes, tile.shape[-1] * tile.item_bytes, is_block, count))
            return [self._new(tile, is_data=True)]
        elif not tile:
            return [_Value(self._number(op, [each.number for each in operands]))]
        elif op.name in _VIEWS:
            return [next((each for each in operands if each.is_data), _Value(tile=tile))]
        elif tile.is_float and not tile.is_pointers and op.name != "arith.constant":
            self._float_operations += math.prod(tile.shape) * count
        is_data = op.name == "tt.dot" or any(each.is_data for each in operands)
        return [self._new(tile, is_data=is_data and bool(tile and tile.is_float)) for _ in op.results]

    def _product(self, op: Operation, left: _Tile, result: _Tile, count: float) -> None:
        *batch, rows, columns = result.shape
        is_suited = left.item_bytes < 4 or (left.item_bytes == 4 and "tf32" in op.text)
        product = Product(rows, columns, left.shape[-1], left.item_bytes, is_suited, count * math.prod(batch))
        self._products.append(product)
        self._fences.append(self._step)

    def _loop(self, op: Operation, scope: dict[str, _Value], count: float) -> list[_Value]:
        starts = [scope.get(name) or _Value() for name in re.findall(rf"{VALUE} = ({VALUE})", op.text)]
        turns, counter = _UNKNOWN_SIZE // 64, []
        if op.name == "scf.for":
            first, *starts = starts
            end, step = (scope.get(name, _Value()).number for name in re.findall(rf"(?:to|step) ({VALUE})", op.text))
            span = _UNKNOWN_SIZE if end is None or first.number is None else end - first.number
            turns = min(max(-(-span // (step or 1)), 0), _MAX_TURNS)
            counter = [_Value((first.number or 0) + turns // 2 * (step or 1))]
        began, accesses = self._step, len(self._accesses)
        carried = [self._new(each.tile, is_data=_is_floats(each.tile)) for each in starts]
        for region in op.regions:
            self._region(region, [*counter, *carried], scope, count * turns)
        self._turns += count * turns * (len(self._accesses) > accesses)
        for value in self._data:  # what the body reads from outside is needed again in the next turn
            if value.first_step < began < value.last_step:
                value.last_step = self._step
        return [self._new(each.tile, is_data=each.is_data) for each in carried]

    def _number(self, op: Operation, operands: Sequence[int | None]) -> int | None:
        if op.name == "arith.constant":
            return int(found[1]) if (found := re.match(r" (-?\d+) : i", op.text)) else None
        if op.name in ("tt.get_program_id", "tt.get_num_programs"):
            size = self._grid["xyz".index(op.text.split()[0])]
            return size // 2 if op.name == "tt.get_program_id" else size
        if op.name in _CASTS:
            return operands[0]
        if op.name not in _ARITHMETIC:
            return None
        left, right = operands
        if op.name in ("arith.divsi", "arith.minsi"):  # as in a count of blocks, or a bound on a size
            left = _UNKNOWN_SIZE if left is None else left
        return None if left is None or right is None else _ARITHMETIC[op.name](left, right)

    def _new(self, tile: _Tile | None, *, is_data: bool) -> _Value:
        value = _Value(None, tile, is_data, self._step, self._step)
        if is_data:
            self._data.append(value)
        return value


def _last(tiles: Sequence[_Tile]) -> _Tile | None:
    return tiles[-1] if tiles else None


def _is_floats(tile: _Tile | None) -> bool:
    return bool(tile and tile.is_float and not tile.is_pointers)
