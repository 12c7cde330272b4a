"""Tuning files: decisions that a project commits, so that production builds each kernel once and searches nothing."""

from __future__ import annotations

import linecache
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, FailFast, NonNegativeInt, StringConstraints

from xpu_core._formats.compiler_names import compiler_name
from xpu_core._formats.fields import PowerOfTwo
from xpu_core._formats.files import read_versioned_json, updating, write_text
from xpu_core._formats.locations import Located, installed_path, source_file
from xpu_core._model.modes import normalise_mode

_Lower = Annotated[str, StringConstraints(to_lower=True, strip_whitespace=True)]


def _mode(value: Any) -> str:
    """Accept any number, since CUDA's register caps are modes too. The target validates it later."""
    return str(value).strip() if str(value).strip().isdecimal() else normalise_mode(value)


class TunedKernel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    #: From `file_of`. Saving replaces entries by `file`, while look-ups match them by `code`.
    file: str = ""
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


class TunedWinner(BaseModel):
    """The config that a `@triton.autotune` kernel takes for one value of its `key`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    file: str = ""
    key: str
    target: _Lower
    config: str
    #: Whether it was timed on the target. One that was only ranked serves only where nothing is to be timed.
    timed: bool
    code: _Lower
    compiler: str

    @property
    def identity(self) -> tuple[str, str, str, bool]:
        return self.name, self.key, self.target, self.timed


_Entry = TypeVar("_Entry", TunedKernel, TunedWinner)


class TuningFile(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    format: int = 1
    kernels: Annotated[list[TunedKernel], FailFast()]
    autotuned: Annotated[list[TunedWinner], FailFast()] = []


def file_of(kernel: Located, tuning: Path) -> str:
    """The kernel's file, relative to site-packages or to the tuning file, so that every checkout agrees.

    Empty if file and name do not identify the kernel: the file is generated, or defines that name twice.
    """
    file, definition = source_file(kernel), re.compile(rf"\s*def {re.escape(kernel.name)}\b")
    if not file or (os.path.isfile(file) and len(list(filter(definition.match, linecache.getlines(file)))) > 1):
        return ""
    return installed_path(file) or os.path.relpath(os.path.realpath(file), _folder_of(tuning))


def _folder_of(tuning: Path) -> str:
    return os.path.dirname(os.path.realpath(tuning))


def read_tuning(path: Path) -> TuningFile:
    return read_versioned_json(path, TuningFile, "tuning file")


def save_tuning(kernels: Sequence[TunedKernel], winners: Sequence[TunedWinner], path: Path) -> None:
    """Add decisions to a tuning file. Entries for other kernels, targets and compilers stay."""
    with updating(path):
        old = read_tuning(path) if path.exists() else TuningFile(kernels=[])
        new = TuningFile(kernels=_merged(old.kernels, kernels, path), autotuned=_merged(old.autotuned, winners, path))
        write_text(path, new.model_dump_json(indent=2, exclude=None if new.autotuned else {"autotuned"}) + "\n")


def _key_of(entry: TunedKernel | TunedWinner) -> tuple[Any, ...]:
    return *entry.identity, entry.compiler, entry.file, entry.code


def _merged(stored: Sequence[_Entry], new: Sequence[_Entry], path: Path) -> list[_Entry]:
    renewed: dict[tuple[object, ...], list[_Entry]] = {}
    for entry in new:
        renewed.setdefault((entry.identity, compiler_name(entry.compiler)), []).append(entry)

    def is_replaced(old: _Entry) -> bool:
        """True if a new entry has the same file, or the same code while the old entry's file is gone."""
        has_file = os.path.isfile(os.path.join(_folder_of(path), old.file))
        rivals = renewed.get((old.identity, compiler_name(old.compiler)), ())
        return any((old.file and old.file == each.file) or (old.code == each.code and not has_file) for each in rivals)

    entries: dict[tuple[Any, ...], _Entry] = {}
    for older in stored:
        if not is_replaced(older):
            entries[_key_of(older)] = older
    entries.update(zip(map(_key_of, new), new, strict=True))
    return [entries[key] for key in sorted(entries)]
