"""Loads of one matrix from a descriptor of many, written as `descriptor.load([batch, row, column]).reshape(M, N)`."""

from __future__ import annotations

import re

from xpu_core._triton.ir.parser import VALUE
from xpu_core._triton.ir.repairs.replacement import PLACE, Replacement

_MAKER_OR_LOAD = re.compile(
    rf"^ *(?P<result>{VALUE}) = (?:"
    rf"tt\.make_tensor_descriptor (?P<base>{VALUE}), \[(?P<shape>.*?)\], \[(?P<strides>.*?)\](?P<padding>.*?) : "
    rf"(?P<pointee><\w+>), <.*?>|"
    rf"tt\.descriptor_load (?P<descriptor>{VALUE})\[(?P<offsets>.*?)\](?P<flags>.*?) : "
    rf"!tt\.tensordesc<(?P<block>.*?)> -> tensor<(?P<tile>\w+)>|.*?){PLACE}",
    re.MULTILINE,
)


def keep_leading_offsets(ttir: str) -> str:
    """Triton 3.7 folds the reshape into the load, and then ignores `batch`: intel-xpu-backend-for-triton#7114.

    Such a load gets a descriptor of its own, for the one matrix. One that a loop carries is left, as 3.7 cannot
    compile those at all.
    """
    makers: dict[str, re.Match[str] | None] = {}

    def repair(match: re.Match[str]) -> str:
        makers[match["result"]] = match if match["base"] else None
        if not match["tile"] or not (dropped := match["offsets"].count(",") + 1 - _rank(match["tile"])):
            return match[0]
        maker = makers.get(match["descriptor"])
        return _of_one_matrix(match, maker, dropped) if maker else match[0]

    return _MAKER_OR_LOAD.sub(repair, ttir) if "tt.descriptor_load" in ttir else ttir


def _rank(tile: str) -> int:
    return len(re.findall(r"\d+x", tile))


def _of_one_matrix(load: re.Match[str], maker: re.Match[str], dropped: int) -> str:
    lines, base, pointee = Replacement(load, "matrix"), maker["base"], maker["pointee"]
    shape, strides, offsets = (text.split(", ") for text in (maker["shape"], maker["strides"], load["offsets"]))
    for size, stride, offset in zip(shape[:dropped], strides, offsets, strict=False):
        # A matrix that lies outside the tensor is all padding, as are the rows after the last.
        is_inside = lines.add(f"arith.cmpi ult, {offset}, {size} : i32")
        offsets[dropped] = lines.add(f"arith.select {is_inside}, {offsets[dropped]}, {shape[dropped]} : i32")
        wide = lines.add(f"arith.extsi {offset} : i32 to i64")
        base = lines.add(f"tt.addptr {base}, {lines.add(f'arith.muli {wide}, {stride} : i64')} : !tt.ptr{pointee}, i64")
    block = load["block"].replace("1x", "", dropped)
    operands = f"{base}, [{', '.join(shape[dropped:])}], [{', '.join(strides[dropped:])}]"
    matrix = lines.add(f"tt.make_tensor_descriptor {operands}{maker['padding']} : {pointee}, <{block}>")
    types = f"!tt.tensordesc<{block}> -> tensor<{load['tile']}>"
    return lines.end(f"tt.descriptor_load {matrix}[{', '.join(offsets[dropped:])}]{load['flags']} : {types}")
