"""Writing IR in the place of one operation."""

from __future__ import annotations

import itertools
import re

#: Ends the pattern of an operation.
PLACE = r"(?P<place> loc\(.*\))?$"


class Replacement:
    """New operations that take the place of the one that was matched, with its `result` and its `place`."""

    def __init__(self, match: re.Match[str], purpose: str) -> None:
        self._names = (f"%xpu_{purpose}_{match.start()}_{number}" for number in itertools.count())
        self._result, self._place = match["result"], match["place"] or ""
        self._lines: list[str] = []

    def name(self) -> str:
        return next(self._names)

    def add(self, operation: str) -> str:
        self._lines.append(f"{(name := self.name())} = {operation}{self._place}")
        return name

    def constant(self, value: int, kind: str) -> str:
        return self.add(f"arith.constant {f'dense<{value}>' if kind.startswith('tensor') else value} : {kind}")

    def end(self, operation: str) -> str:
        return "\n".join([*self._lines, f"{self._result} = {operation}{self._place}"])


def with_element(kind: str, element: str) -> str:
    """A type of the same shape and layout, with another element."""
    return re.sub(r"^(tensor<(?:\d+x)+|)\w+", rf"\g<1>{element}", kind)
