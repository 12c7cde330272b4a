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
        """A sort key that puts spills in loops first, then higher scores."""
        return not (self.kind == "spill" and self.in_loop), -self.score


class Counts(BaseModel):
    """Instruction counts, for one line or for a whole kernel."""

    model_config = ConfigDict(frozen=True)

    #: The total as `instructions`, and the subtotals `spill`, `fill`, `load`, `store`, `atomic`, `block_load`,
    #: `block_store`, `local_load`, `local_store`, `barrier` and `dpas`. Zeros are left out.
    counts: dict[str, int] = {}
    #: The bytes per lane of the loads, and of the stores, that move most of the data. None if there are none.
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
    #: The machine code, zlib-compressed and in base64. Each instruction is a line of tab-separated fields: its index in
    #: `lines`, its offset, `*` if it is in a loop, and its text.
    listing: str = ""
