"""A report's numbers as text."""

from __future__ import annotations


def figure(value: float | None, form: str = "{:g}") -> str:
    return "-" if value is None else form.format(value)
