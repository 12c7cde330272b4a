"""Tuning files: decisions that a project commits, so that production builds each kernel once and searches nothing."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, NonNegativeInt, StringConstraints

from xpu_core._config.model import PowerOfTwo
from xpu_core._errors import BuildError, ConfigError, LimitError
from xpu_core._files import read_versioned_json, write_text
from xpu_core._types import Kernel
from xpu_core._variants import normalise_mode

if TYPE_CHECKING:
    from xpu_core._report.model import KernelReport
    from xpu_core._trials import Trials

_log = logging.getLogger("xpu_core")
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
    kernels: list[TunedKernel]


def read_tuning(path: Path) -> list[TunedKernel]:
    return read_versioned_json(path, TuningFile, "tuning file").kernels


def save_tuning(kernels: Iterable[KernelReport], path: Path) -> None:
    """Add decisions to a tuning file. Entries for other kernels, targets and compilers stay."""
    new = [
        TunedKernel(**kernel.model_dump(include=set(TunedKernel.model_fields)), grf_mode=kernel.mode)
        for kernel in kernels
        if kernel.decided_by not in ("none", "triton")
    ]
    renewed = {(entry.identity, entry.compiler) for entry in new}
    old = read_tuning(path) if path.exists() else []
    kept = [entry for entry in old if (entry.identity, entry.compiler) not in renewed]
    entries = {(*entry.identity, entry.compiler, entry.code): entry for entry in (*kept, *new)}
    write_text(path, TuningFile(kernels=[entries[key] for key in sorted(entries)]).model_dump_json(indent=2) + "\n")


class Tuning:
    """The tuning file of a runtime, if it has one."""

    def __init__(self, path: Path | None) -> None:
        self._entries: dict[tuple[str, str, str], list[TunedKernel]] = {}
        for entry in read_tuning(path) if path else ():
            self._entries.setdefault(entry.identity, []).append(entry)

    def look_up(self, trials: Trials, kernel: Kernel) -> tuple[TunedKernel | None, list[str]]:
        """The entry that holds for this kernel, built; or why its entries do not."""
        notes = []
        entries = self._entries.get((kernel.name, kernel.signature, trials.target.name), [])
        for entry in [entry for entry in entries if entry.compiler == trials.target.compiler_version] or entries:
            reason = _why_stale(entry, trials, kernel)
            if reason is None:
                return entry, []
            notes.append(f"The tuning file's entry is stale and was ignored: {reason}.")
            _log.info("%s: %s", kernel.name, notes[-1])
        return None, notes


def _why_stale(entry: TunedKernel, trials: Trials, kernel: Kernel) -> str | None:
    if entry.compiler != trials.target.compiler_version:
        return f"it was made with the compiler {entry.compiler}, and this is {trials.target.compiler_version}"
    try:
        variant = trials.variant(entry.grf_mode, entry.num_warps, entry.sub_group_size)
        if kernel.grf_mode != "default" and variant.mode != trials.variant(kernel.grf_mode).mode:
            return f"grf_mode is now set to {kernel.grf_mode}"
        if trials.config_pins_warps and variant[1:] != (kernel.num_warps, kernel.sub_group_size):
            return "the config now sets other warps"
        if trials.source.warps_pinned and variant[1:] != (kernel.num_warps, kernel.sub_group_size):
            return f"its warps must stay, as {trials.source.warps_pinned}"
        if trials.lowered(variant).digest != entry.code:
            return "the kernel's code, or Triton's reading of it, has changed"
        spill_bytes = trials(*variant).spill_bytes
    except (ConfigError, LimitError) as error:
        return str(error)
    except BuildError as error:
        return f"its variant no longer builds ({error.cause})"
    if spill_bytes > (entry.spill_bytes or 0):
        return f"its variant now spills {spill_bytes} bytes, not {entry.spill_bytes}"
    return None
