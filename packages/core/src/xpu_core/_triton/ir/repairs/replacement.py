"""A builder for the IR that replaces one operation."""

from __future__ import annotations

import itertools
import re

#: The end of an operation's pattern: its optional source location.
PLACE = r"(?P<place> loc\(.*\))?$"


class Replacement:
    """Collects new operations. `match` is the old one, and must have the groups `result` and `place`."""

    def __init__(self, match: re.Match[str], purpose: str) -> None:
        self._names = (f"%xpu_{purpose}_{match.start()}_{number}" for number in itertools.count())
        self._result, self._place = match["result"], match["place"] or ""
        self._lines: list[str] = []

    def name(self) -> str:
        """A fresh value name."""
        return next(self._names)

    def add(self, operation: str) -> str:
        """Append an operation, and return the name of its result."""
        self._lines.append(f"{(name := self.name())} = {operation}{self._place}")
        return name

    def constant(self, value: int, kind: str) -> str:
        return self.add(f"arith.constant {f'dense<{value}>' if kind.startswith('tensor') else value} : {kind}")

    def end(self, operation: str) -> str:
        """Append the last operation, which defines the original result, and return all the text."""
        return "\n".join([*self._lines, f"{self._result} = {operation}{self._place}"])


def with_element(kind: str, element: str) -> str:
    """A type with the same shape and layout, but another element type."""
    return re.sub(r"^(tensor<(?:\d+x)+|)\w+", rf"\g<1>{element}", kind)
