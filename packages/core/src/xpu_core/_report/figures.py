"""A report's numbers as text."""

from __future__ import annotations


def figure(value: float | None, form: str = "{:g}") -> str:
    return "-" if value is None else form.format(value)


def size(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:.2f} GiB" if size_bytes >= 2**30 else f"{size_bytes / 2**20:.2f} MiB"
