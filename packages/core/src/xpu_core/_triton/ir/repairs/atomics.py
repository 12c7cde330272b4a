"""Works around Triton before 3.6, which returns the result of a small atomic to only one thread."""

from __future__ import annotations

import itertools
import math
import re

from xpu_core._triton.ir.parser import VALUE
from xpu_core._triton.ir.repairs.replacement import PLACE, Replacement

_ATOMIC = re.compile(
    rf"^ *(?P<result>{VALUE}) = (?P<operation>tt\.atomic_(?:rmw|cas) [^%]*)(?P<operands>%[^:\n]*) : \(.*\) -> "
    rf"tensor<(?P<shape>(?:\d+x)+)(?P<element>[a-z]+(?P<bits>\d+))>{PLACE}",
    re.MULTILINE,
)


def share_atomic_results(ttir: str, threads: int) -> str:
    """Give an atomic's result to every thread that holds the element, not only the one that ran it: triton#7402.

    The atomic gets a new leading axis, large enough that no two threads share an element. Only the first row takes
    effect, and a reduction over that axis broadcasts its result.
    """

    def share(match: re.Match[str]) -> str:
        shape, element, word = match["shape"], match["element"], f"i{match['bits']}"
        rows = threads // math.prod(map(int, shape.split("x")[:-1]))
        if rows < 2 or len(re.findall(rf"{re.escape(match['result'])}(?![\w.$-])", ttir)) < 2:
            return match[0]
        lines = Replacement(match, "atomic")

        def grown(kind: str) -> str:
            return f"tensor<{rows}x{shape}{kind}>"

        def repeated(value: str, kind: str) -> str:
            row = f"tensor<1x{shape}{kind}>"
            value = lines.add(f"tt.expand_dims {value} {{axis = 0 : i32}} : tensor<{shape}{kind}> -> {row}")
            return lines.add(f"tt.broadcast {value} : {row} -> {grown(kind)}")

        columns = [f"tensor<{rows}x{'1x' * rank}i32>" for rank in range(shape.count("x") + 1)]
        index = lines.add(f"tt.make_range {{end = {rows} : i32, start = 0 : i32}} : {columns[0]}")
        for before, after in itertools.pairwise(columns):
            index = lines.add(f"tt.expand_dims {index} {{axis = 1 : i32}} : {before} -> {after}")
        index = lines.add(f"tt.broadcast {index} : {columns[-1]} -> {grown('i32')}")
        is_first = lines.add(f"arith.cmpi eq, {index}, {lines.constant(0, grown('i32'))} : {grown('i32')}")

        def first_row(value: str, otherwise: str, kind: str) -> str:
            return lines.add(f"arith.select {is_first}, {value}, {otherwise} : {grown('i1')}, {grown(kind)}")

        is_swap = match["operation"].startswith("tt.atomic_cas")
        kinds = [f"!tt.ptr<{element}>", element, element if is_swap else "i1"]
        operands = [repeated(*each) for each in zip(match["operands"].split(", "), kinds, strict=False)]
        if is_swap:  # it has no mask, so the other rows swap a value for itself
            operands[2] = first_row(operands[2], operands[1], element)
        else:
            operands[2:] = [lines.add(f"arith.andi {is_first}, {(*operands, is_first)[2]} : {grown('i1')}")]
        types = f"({', '.join(map(grown, kinds))}) -> {grown(element)}"
        found = lines.add(f"{match['operation']}{', '.join(operands)} : {types}")
        found = lines.add(f"tt.bitcast {found} : {grown(element)} -> {grown(word)}")
        found = first_row(found, lines.constant(0, grown(word)), word)
        left, right, both = lines.name(), lines.name(), lines.name()
        shared = lines.add(
            f'"tt.reduce"({found}) <{{axis = 0 : i32}}> ({{\n^bb0({left}: {word}, {right}: {word}):\n'
            f"{both} = arith.ori {left}, {right} : {word}\ntt.reduce.return {both} : {word}\n"
            f"}}) : ({grown(word)}) -> tensor<{shape}{word}>"
        )
        return lines.end(f"tt.bitcast {shared} : tensor<{shape}{word}> -> tensor<{shape}{element}>")

    return _ATOMIC.sub(share, ttir)
