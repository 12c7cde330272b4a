"""Tuning files: decisions that a project commits, so that production builds each kernel once and searches nothing."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, FailFast, NonNegativeInt, StringConstraints

from xpu_core._formats.fields import PowerOfTwo
from xpu_core._formats.files import read_versioned_json, updating, write_text
from xpu_core._model.modes import normalise_mode

_Lower = Annotated[str, StringConstraints(to_lower=True, strip_whitespace=True)]


def _mode(value: Any) -> str:
    """Any number passes here, as CUDA's register caps are modes too. The target has the last word."""
    return str(value).strip() if str(value).strip().isdecimal() else normalise_mode(value)


class TunedKernel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    signature: str
    target: _Lower
    grf_mode: Annotated[str, BeforeValidator(_mode)]
    num_warps: PowerOfTwo
    sub_group_size: PowerOfTwo
    spill_bytes: NonNegativeInt | None
    default_spill_bytes: NonNegativeInt | None
    reason: str
    code: _Lower
    compiler: str

    @property
    def identity(self) -> tuple[str, str, str]:
        return self.name, self.signature, self.target


class TuningFile(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    format: int = 1
    kernels: Annotated[list[TunedKernel], FailFast()]


def read_tuning(path: Path) -> list[TunedKernel]:
    return read_versioned_json(path, TuningFile, "tuning file").kernels


def save_tuning(new: Sequence[TunedKernel], path: Path) -> None:
    """Add decisions to a tuning file. Entries for other kernels, targets and compilers stay."""
    renewed = {(entry.identity, entry.compiler) for entry in new}
    with updating(path):
        old = read_tuning(path) if path.exists() else []
        kept = [entry for entry in old if (entry.identity, entry.compiler) not in renewed]
        entries = {(*entry.identity, entry.compiler, entry.code): entry for entry in (*kept, *new)}
        write_text(path, TuningFile(kernels=[entries[key] for key in sorted(entries)]).model_dump_json(indent=2) + "\n")
