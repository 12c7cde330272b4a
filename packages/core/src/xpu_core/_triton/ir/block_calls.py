"""The 2D block instructions in LLVM IR. Triton spells them as built-ins of OpenCL or SPIR-V, or as intrinsics."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable

from xpu_core._model.block_io import BlockAccess

_CALL = re.compile(
    r"^(?P<head> +(?:%[\w.]+ = )?(?:tail )?call [^@\n]*@(?P<name>[\w.]*(?:2d_block_|2DBlock)[\w.]*)\()"
    r"(?P<arguments>(?:[^()\n]|\([^()\n]*\))*)(?P<tail>\).*)\n",
    re.MULTILINE,
)
_DEFINITION = re.compile(r"^ +(%[\w.]+) = (.*)", re.MULTILINE)
_FUNCTION = re.compile(r"^define .*?^}$", re.MULTILINE | re.DOTALL)
_POINTER = "ptr addrspace(1)"


class BlockCall:
    """One call. Reading or setting an operand adds the instructions that convert it from or to the call's own spelling.

    The operands are those of `BlockAccess`: `base` as an i64, and `width`, `height`, `pitch` and `column` as i32.
    """

    def __init__(self, match: re.Match[str], definitions: dict[str, str]) -> None:
        self._match, self._definitions, name = match, definitions, match["name"]
        self._arguments = re.findall(r"(?:<[^>]*>|[^,<])+", match["arguments"])
        self._lines: list[str] = []
        self._names = (f"%block.{match.start()}.{number}" for number in itertools.count())
        self._is_intrinsic = "GenISA" in name
        self.is_prefetch, self.is_removed = "prefetch" in name.lower(), False
        if self._is_intrinsic:
            first, (bits, columns, count) = 0, (int(self._argument(at)) for at in (6, 7, 9))
        elif shape := re.search(r"_(\d+)b_\d+r(\d+)x(\d+)c", name):
            first, (bits, columns, count) = 0, map(int, shape.groups())
        else:
            size, columns, _, count = (int(self._argument(at)) for at in range(4))
            first, bits = 5 if "Store" in name else 4, 8 * size
        self.element_bytes, self.columns, self.row_bytes = bits // 8, columns, bits // 8 * columns * count
        self._at = {operand: first + at for at, operand in enumerate(("base", "width", "height", "pitch", "column"))}

    def constants(self) -> BlockAccess:
        """The operands that are literals."""
        given = (self._argument(self._at[operand]) for operand in ("width", "height", "pitch"))
        width, height, pitch = (
            int(each) + self._is_intrinsic if each.lstrip("-").isdigit() else None for each in given
        )
        return BlockAccess(
            element_bytes=self.element_bytes, width=width, height=height, pitch=pitch, columns=self.columns
        )

    def derives_from(self, operand: str, source: str, through: str) -> bool:
        """Whether an instruction that matches `source` feeds the operand, by way of those that match `through`."""
        waiting, seen = [self._argument(self._at[operand])], set()
        while waiting:
            seen.add(value := waiting.pop())
            instruction = self._definitions.get(value, "")
            if re.search(source, instruction):
                return True
            if re.match(through, instruction):
                waiting += set(re.findall(r"%[\w.]+", instruction)) - seen
        return False

    def add(self, instruction: str) -> str:
        """Put an instruction in front of the call, and give its result."""
        self._lines.append(f"  {(name := next(self._names))} = {instruction}\n")
        return name

    def __getitem__(self, operand: str) -> str:
        value = self._argument(self._at[operand])
        if operand == "base":
            return value if self._is_intrinsic else self.add(f"ptrtoint {_POINTER} {value} to i64")
        if operand == "column":
            return value if self._is_intrinsic else self.add(f"extractelement <2 x i32> {value}, i32 0")
        return self.add(f"add i32 {value}, 1") if self._is_intrinsic else value

    def __setitem__(self, operand: str, value: str | int) -> None:
        at = self._at[operand]
        if self._is_intrinsic and operand not in ("base", "column"):
            value = value - 1 if isinstance(value, int) else self.add(f"sub i32 {value}, 1")
        elif operand == "base" and not self._is_intrinsic:
            value = self.add(f"inttoptr i64 {value} to {_POINTER}")
        elif operand == "column" and not self._is_intrinsic:
            value = self.add(f"insertelement <2 x i32> {self._argument(at)}, i32 {value}, i32 0")
        self._arguments[at] = self._arguments[at].removesuffix(self._argument(at)) + str(value)

    def __str__(self) -> str:
        call = f"{self._match['head']}{','.join(self._arguments)}{self._match['tail']}\n"
        return "" if self.is_removed else "".join([*self._lines, call])

    def _argument(self, at: int) -> str:
        """Without its type and attributes."""
        return str(re.findall(r"<[^<]*>$|\S+$", self._arguments[at])[0])


def edit_block_calls(llir: str, edit: Callable[[BlockCall], None]) -> str:
    """Give each call to `edit`, and write it back."""

    def in_function(function: re.Match[str]) -> str:
        definitions = dict(_DEFINITION.findall(function[0]))

        def edited(match: re.Match[str]) -> str:
            edit(call := BlockCall(match, definitions))
            return str(call)

        return _CALL.sub(edited, function[0])

    return _FUNCTION.sub(in_function, llir) if "2d_block_" in llir or "2DBlock" in llir else llir
