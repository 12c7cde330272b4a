"""The addresses with which Triton gathers and scatters a block pointer or a descriptor, in MLIR's LLVM dialect."""

from __future__ import annotations

import re

from xpu_core._triton.ir.parser import VALUE
from xpu_core._triton.ir.repairs.replacement import PLACE, Replacement

_FUNCTION = re.compile(r"(?=^ *llvm\.func )", re.MULTILINE)
_STEP = re.compile(rf"({VALUE}) = llvm\.(add|mul|trunc|mlir\.constant)[ (]({VALUE}|0 )(?:, ({VALUE}))?")
_ADDRESS = re.compile(
    rf"^ *(?P<result>{VALUE}) = llvm\.getelementptr (?P<base>{VALUE})\[(?P<offset>{VALUE})\] : "
    rf"\(!llvm\.ptr<1>, i32\)(?P<types> -> .*?){PLACE}",
    re.MULTILINE,
)
_Steps = dict[str, tuple[str, str, str]]


def widen_offsets(module: str) -> str:
    """Strides have 64 bits, but Triton cuts them to 32 and sums there, so it misses elements from the 2^31st on."""
    return "".join(map(_widened, _FUNCTION.split(module)))


def _widened(function: str) -> str:
    steps = {result: (name, left, right) for result, name, left, right in _STEP.findall(function)}

    def widen(match: re.Match[str]) -> str:
        lines, address = Replacement(match, "wide"), f"llvm.bitcast {match['base']} : !llvm.ptr<1> to !llvm.ptr<1>"
        terms = _terms(match["offset"], steps)
        for index, stride in terms:
            offset = lines.add(f"llvm.mul {lines.add(f'llvm.sext {index} : i32 to i64')}, {stride} : i64")
            address = f"llvm.getelementptr {lines.add(address)}[{offset}] : (!llvm.ptr<1>, i64){match['types']}"
        return lines.end(address) if terms else match[0]

    return _ADDRESS.sub(widen, function)


def _terms(offset: str, steps: _Steps) -> list[tuple[str, str]]:
    """The index and the whole stride of each axis, if `offset` is `index * trunc(stride) + (... + 0)`.

    A kernel's own arithmetic never has that form, as its additions of zero were folded long before.
    """
    terms: list[tuple[str, str]] = []
    other = ("", "", "")
    while (step := steps.get(offset, other))[0] == "add":
        product = steps.get(step[1], other)
        cut = steps.get(product[2], other)
        if (product[0], cut[0]) != ("mul", "trunc"):
            return []
        terms.insert(0, (product[1], cut[1]))
        offset = step[2]
    return terms if step[0] == "mlir.constant" else []
