"""Field types that the config and the stored files share."""

from __future__ import annotations

from typing import Annotated

from pydantic import AfterValidator


def _power_of_two(value: int) -> int:
    if value < 1 or value & (value - 1):
        raise ValueError("must be a power of two")
    return value


PowerOfTwo = Annotated[int, AfterValidator(_power_of_two)]
