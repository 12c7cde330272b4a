"""What a kernel's machine code does, line by line. These are static counts: nothing here is a time."""

from __future__ import annotations

from typing import Annotated

from pydantic import BaseModel, ConfigDict, FailFast


class Finding(BaseModel):
    """A likely cause of slowness."""

    model_config = ConfigDict(frozen=True)

    kind: str
    #: `file:line`, and that of the kernel's line which inlined it, if it is in a helper.
    location: str
    caller: str = ""
    message: str
    advice: str
    in_loop: bool = False
    #: For ranking only. It has no unit.
    score: int = 0

    @property
    def rank(self) -> tuple[bool, int]:
        """Lowest first."""
        return not (self.kind == "spill" and self.in_loop), -self.score


class Counts(BaseModel):
    model_config = ConfigDict(frozen=True)

    #: Of `instructions`, and among them `spill`, `fill`, `load`, `store`, `atomic`, `block_load`, `block_store`,
    #: `local_load`, `local_store`, `barrier` and `dpas`. One that is 0 is left out.
    counts: dict[str, int] = {}
    #: The bytes for each lane with which the bulk of the data is loaded, and stored. None with no such message.
    load_width: int | None = None
    store_width: int | None = None
    #: Whether any of the instructions lies in a loop.
    in_loop: bool = False


class Line(Counts):
    """A line of source. A helper's line is listed once for each line of the kernel that calls it."""

    location: str
    caller: str = ""
    source: str = ""


class Profile(Counts):
    findings: Annotated[tuple[Finding, ...], FailFast()] = ()
    lines: Annotated[tuple[Line, ...], FailFast()] = ()
    #: The model's operators that Inductor fused into this kernel.
    ops: Annotated[tuple[str, ...], FailFast()] = ()
    #: Base64 of zlib of a line for each instruction: its index in `lines`, its offset, `*` in a loop, and its text,
    #: with tabs between them.
    listing: str = ""
