"""Lists a kernel's loads, stores, dots and reductions from Triton GPU IR, for a profile to explain."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from xpu_core import IrOperation, printable, read_ir
from xpu_core_l0._profile.debug_lines import Frames, Position
from xpu_core_l0._profile.strides import Obstacle, Strides

_Kind = Literal["load", "store", "dot", "reduction"]
_KINDS: dict[str, _Kind] = {
    **dict.fromkeys(("tt.load", "tt.descriptor_load"), "load"),
    **dict.fromkeys(("tt.store", "tt.descriptor_store"), "store"),
    **dict.fromkeys(("tt.dot", "tt.dot_scaled"), "dot"),
    **dict.fromkeys(("tt.reduce", "tt.scan"), "reduction"),
}
#: Operations that only move or cast a tile on its way from a load to a dot.
_PASSES_TILES = re.compile(
    r".*\.(convert_layout|local_alloc|local_load|memdesc_trans|trans|fp_to_fp|extf|truncf|bitcast)"
)
_TENSOR = re.compile(r"tensor<((?:\d+x)+)(?:!tt\.ptr<)?([a-z]+(\d+)\w*)")


@dataclass(eq=False)
class TensorOp:
    kind: _Kind
    frames: Frames
    in_loop: bool
    #: The number of elements of an access, or of multiplications of a dot.
    size: int
    dtype: str
    element_bytes: int
    obstacle: Obstacle | None = None
    #: An access through a block pointer or a descriptor.
    is_block: bool = False
    #: A dot that Triton has laid out for the matrix engine.
    uses_dpas: bool = False
    #: For a dot, the loads of those operands that are tiles of a matrix in memory.
    tiles: list[TensorOp] = field(default_factory=list)


@dataclass(frozen=True)
class Outline:
    operations: list[TensorOp]
    #: Every chain of inlined calls. The machine code's debug lines keep only the two ends of each.
    chains: set[Frames]


def outline(ttgir: str, parameters: Sequence[str]) -> Outline:
    """`parameters` are the names of the kernel's arguments. Raises `FormatError`."""
    places = _locations(ttgir)
    dpas_layouts = re.findall(r"^(#\w+) = #\w+\.dpas<", ttgir, re.MULTILINE)
    found: dict[IrOperation, TensorOp] = {}
    for function in read_ir(ttgir).regions[0][0].operations:
        if function.name != "tt.func" or not function.regions:
            continue
        strides = Strides(function, parameters if "public" in function.text else ())
        definitions = {result: operation for operation in function.walk() for result in operation.results}
        for operation, in_loop in _walk(function, False):
            if not (kind := _KINDS.get(operation.name)) or not (tensors := _TENSOR.findall(operation.text)):
                continue
            shape, dtype, bits = tensors[0]
            frames = places.get(operation.location, ())
            found[operation] = own = TensorOp(kind, frames, in_loop, math.prod(_sizes(shape)), dtype, int(bits) // 8)
            if kind == "dot":
                own.size *= _sizes(tensors[-1][0])[-1]
                layout = operation.text.rpartition("->")[2]
                own.uses_dpas = ".dpas<" in layout or any(f"{name}>" in layout for name in dpas_layouts)
                chains = [list(_defining_chain(value, definitions)) for value in operation.operands[:2]]
                loads = [step for chain in chains for step in chain if step in found and found[step].kind == "load"]
                own.tiles = [found[load] for load in loads if found[load].is_block or strides.is_tile(load.operands[0])]
                own.dtype = _before_widening(chains) or dtype
            elif kind != "reduction":
                own.is_block = "descriptor" in operation.name or strides.is_block_pointer(operation.operands[0])
                own.obstacle = strides.obstacle(operation)
    return Outline(list(found.values()), set(filter(None, places.values())))


def _sizes(shape: str) -> list[int]:
    return [int(size) for size in shape.split("x")[:-1]]


def _walk(operation: IrOperation, in_loop: bool) -> Iterator[tuple[IrOperation, bool]]:
    yield operation, in_loop
    for region in operation.regions:
        for block in region:
            for inner in block.operations:
                yield from _walk(inner, in_loop or operation.name in ("scf.for", "scf.while"))


def _defining_chain(value: str, definitions: Mapping[str, IrOperation]) -> Iterator[IrOperation]:
    """The operations that define `value`, followed backwards for as long as they only move or cast it."""
    while definition := definitions.get(value):
        yield definition
        if not _PASSES_TILES.fullmatch(definition.name) or not definition.operands:
            return
        value = definition.operands[0]


def _before_widening(chains: Sequence[Sequence[IrOperation]]) -> str | None:
    """The operands' dtype as the author wrote it. Triton widens both operands of a dot that does not use DPAS."""
    casts = [next((step for step in chain if step.name.endswith((".fp_to_fp", ".extf"))), None) for chain in chains]
    dtypes = {_TENSOR.findall(cast.text)[0][1] if cast else None for cast in casts}
    return dtypes.pop() if len(dtypes) == 1 else None


def _locations(ir: str) -> dict[str, Frames]:
    """The source frames for each location alias. One pass is enough, as aliases are defined before they are used."""
    places: dict[str, Frames] = {}
    for alias, text in re.findall(r"^(#loc\d*) = loc\((.*)\)$", ir, re.MULTILINE):
        if place := re.fullmatch(r'"(.*)":(\d+):(\d+)', text):
            file = re.sub(rb"\\([0-9A-F]{2})", lambda byte: bytes.fromhex(byte[1].decode()), place[1].encode())
            places[alias] = (Position(printable(os.fsdecode(file)), int(place[2]), int(place[3])),)
        else:
            parts = [places.get(other, ()) for other in re.findall(r"#loc\d*", text)]
            places[alias] = sum(parts if text.startswith("callsite") else parts[:1], ())
    return places
