"""What the built-in policies share."""

from __future__ import annotations

from xpu_core import Build, Builder, BuildError, LimitError


def try_build(build: Builder, mode: str, *shape: int) -> Build | None:
    """A variant, or None if it cannot be had. The report keeps the reason."""
    try:
        return build(mode, *shape)
    except (BuildError, LimitError):
        return None


def spills(outcome: Build | Exception) -> str:
    if isinstance(outcome, Exception):
        return "fails to build"
    return f"spills {outcome.spill_bytes} bytes" if outcome.spill_bytes else "does not spill"
