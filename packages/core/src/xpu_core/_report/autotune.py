"""The record of one choice among the configs of a `@triton.autotune` kernel."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated

from pydantic import BaseModel, ConfigDict, FailFast


class ConfigReport(BaseModel):
    """One config. Its figures are None if it was not built, and `time_ms` if it was not timed."""

    model_config = ConfigDict(frozen=True)

    config: str
    #: From 1, by the ranking. Times do not change it.
    rank: int
    reasons: str = ""
    time_ms: float | None = None
    #: The rank of a config that gives the same code, and whose time this one has.
    same_as: int | None = None
    grf: int | None = None
    spill_bytes: int | None = None
    error: str | None = None

    @property
    def remarks(self) -> str:
        same = f"same code as {self.same_as}" if self.same_as else ""
        return "; ".join(filter(None, [self.error, same, self.reasons]))


class AutotuneReport(BaseModel):
    """The winner for one kernel and one value of its `key`."""

    model_config = ConfigDict(frozen=True)

    name: str
    location: str = ""
    origin: str = "user"
    key: str
    target: str
    winner: str
    #: `timing`, `ranking` or `tuning file`.
    decided_by: str
    #: Whether the winner was timed on the target itself, rather than on the CPU device or a simulated GPU.
    timed_on_target: bool = False
    #: Whether an earlier process made the choice.
    cached: bool = False
    #: By rank.
    configs: Annotated[tuple[ConfigReport, ...], FailFast()] = ()
    #: A hash of the kernel's text and configs, and the native compiler's version.
    code: str = ""
    compiler: str = ""

    @property
    def verdict(self) -> str:
        how = f"by {self.decided_by}"
        if self.decided_by == "timing" and not self.timed_on_target:
            how += f", though not on {self.target}"
        return f"Chosen {how}{' in an earlier process' * self.cached}: {self.winner}"


def merge_winners(records: Iterable[AutotuneReport]) -> tuple[AutotuneReport, ...]:
    """One record for each choice that several processes, or several activations, have made alike."""
    merged: dict[tuple[str, ...], AutotuneReport] = {}
    for each in records:
        merged.setdefault(
            (each.name, each.location, each.code, each.key, each.target, each.winner, each.decided_by), each
        )
    return tuple(merged.values())
