"""The report. Its JSON form is versioned by `format`: keys are added, never changed or removed."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, FailFast, Field, ValidationError

from xpu_core._formats.compiler_names import compiler_name
from xpu_core._formats.files import explain, read_versioned_json, write_text
from xpu_core._formats.locations import installed_path, source_file
from xpu_core._formats.tuning import TunedKernel, TunedWinner, file_of, save_tuning
from xpu_core._model.errors import ConfigError, Fault, FormatError, printable
from xpu_core._report.autotune import AutotuneReport, merge_winners
from xpu_core._report.figures import size
from xpu_core._report.profile import Profile

SUFFIXES = (".json", ".html")
#: A kernel with a profile takes tens of KiB.
MAX_BYTES = 1 << 30
_Texts = Annotated[tuple[str, ...], FailFast()]


class TrialReport(BaseModel):
    """One variant that was built, or that failed with `error`."""

    model_config = ConfigDict(frozen=True)

    mode: str
    num_warps: int
    sub_group_size: int
    grf: int | None = None
    spill_bytes: int | None = None
    local_memory_bytes: int | None = None
    occupancy: float | None = None
    build_seconds: float | None = None
    time_ms: float | None = None
    error: str | None = None


class KernelReport(BaseModel):
    """The decision for one specialisation of a kernel on one target.

    With the CPU as the target there are no registers to count, so `grf`, `occupancy` and the spills are None.
    """

    model_config = ConfigDict(frozen=True)

    name: str
    target: str = ""
    location: str = ""
    signature: str = ""
    origin: str = "user"
    mode: str = "default"
    grf: int | None
    num_warps: int
    sub_group_size: int = 32
    spill_bytes: int | None
    #: The spill of the kernel as written. Also None if it does not build that way.
    default_spill_bytes: int | None
    local_memory_bytes: int = 0
    occupancy: float | None = None
    #: Native builds for the target that this process really ran.
    builds: int
    #: Extra builds for the CPU device, when that runs a kernel that was tuned for a GPU.
    device_builds: int = 0
    build_seconds: float = 0
    decided_by: str = ""
    reason: str
    advice: str = ""
    notes: _Texts = ()
    trials: Annotated[tuple[TrialReport, ...], FailFast()] = ()
    #: The compiler died or was stopped in a trial, so a later run may decide better. Not cached or saved.
    provisional: bool = False
    #: A hash of the kernel's IR, and the native compiler's version.
    code: str = ""
    compiler: str = ""
    #: Set if the `profile` setting is on. If profiling failed, a note says why.
    profile: Profile | None = None


class UnbuiltKernel(BaseModel):
    """A `@triton.jit` kernel of the project for which the run has no figures."""

    model_config = ConfigDict(frozen=True)

    name: str
    location: str


class CheckFinding(BaseModel, Fault):
    """A `CheckError` as the report stores it."""

    model_config = ConfigDict(frozen=True)

    message: str


class MemoryReport(BaseModel):
    """The most memory that the tensors of one process took on an emulated card."""

    model_config = ConfigDict(frozen=True)

    card: str
    total_bytes: int = Field(gt=0, lt=2**63)
    peak_bytes: int = Field(ge=0, lt=2**63)
    #: Whether an allocation did not fit, whatever became of the error.
    out_of_memory: bool = False


class Report(BaseModel):
    """All decisions of a run. `target` is the first of the targets, and each kernel names its own."""

    model_config = ConfigDict(frozen=True)

    format: int = 1
    device: str
    target: str | None
    kernels: Annotated[tuple[KernelReport, ...], FailFast()]
    #: The winners among the configs of `@triton.autotune` kernels.
    autotuned: Annotated[tuple[AutotuneReport, ...], FailFast()] = ()
    notes: _Texts = ()
    unbuilt: Annotated[tuple[UnbuiltKernel, ...], FailFast()] = ()
    #: The `check` setting.
    checks: _Texts = ()
    #: Those checks that saw at least one launch. None where the report does not say.
    checked: tuple[str, ...] | None = Field(default=None, max_length=64)
    #: What the checks found, even if the program caught the error.
    check_findings: Annotated[tuple[CheckFinding, ...], FailFast()] = ()
    #: False if a process was stopped or died. A note says which.
    complete: bool = True
    #: The ranks of a distributed job that this report covers, and how many the job has.
    ranks: Annotated[tuple[int, ...], FailFast()] = ()
    world_size: int | None = None
    #: For each card that was emulated and used.
    memory: Annotated[tuple[MemoryReport, ...], FailFast()] = ()

    def incomplete(self, reason: str) -> Report:
        """A copy that is marked incomplete, with a note that gives the reason."""
        notes = (*self.notes, f"This report is incomplete: {printable(reason)}.")
        return self.model_copy(update={"complete": False, "notes": notes})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Report:
        """Read a JSON report. Raises `FormatError`."""
        return read_versioned_json(Path(path), cls, "report", MAX_BYTES)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON, or one self-contained page, by the suffix `.json` or `.html`."""
        path = check_report_path(Path(path))
        if path.suffix.lower() == ".json":
            write_text(path, self.model_dump_json(indent=2) + "\n")
        else:
            from xpu_core._report.page import render_page

            remarks = [*memory_lines(self), *compilers(self)]
            write_text(path, render_page(self, summary(self), remarks, finding_lines(self.check_findings)))

    def save_tuning(self, path: str | os.PathLike[str]) -> None:
        """Add the decisions to a tuning file. Its entries for other kernels, targets and compilers stay."""
        fields = set(TunedKernel.model_fields)
        decided = [
            kernel for kernel in self.kernels if kernel.decided_by not in ("none", "triton") and not kernel.provisional
        ]
        try:
            entries = [
                TunedKernel(**kernel.model_dump(include=fields), grf_mode=kernel.mode, file=file_of(kernel, Path(path)))
                for kernel in decided
            ]
        except ValidationError as error:
            raise FormatError(f"The report has a decision that no run makes: {explain(error, TunedKernel)}") from None
        winners = [
            TunedWinner(
                **each.model_dump(include={"name", "key", "target", "code", "compiler"}),
                file=file_of(each, Path(path)),
                config=each.winner,
                timed=each.timed_on_target,
            )
            for each in self.autotuned
            if each.timed_on_target or each.decided_by == "ranking"  # times from elsewhere say nothing of the target
        ]
        save_tuning(entries, winners, Path(path))


def check_report_path(path: Path) -> Path:
    if path.suffix.lower() not in SUFFIXES:
        raise ConfigError(f"The name of the report {path} must end in {' or '.join(SUFFIXES)}")
    return path


def merge_kernels(kernels: Iterable[KernelReport]) -> tuple[KernelReport, ...]:
    """Drop repeated records of one decision, adding up their build counts."""
    merged: dict[tuple[object, ...], KernelReport] = {}
    for kernel in kernels:
        place = source_file(kernel) and kernel.location
        built = (kernel.name, place, kernel.signature, kernel.target, compiler_name(kernel.compiler), kernel.code)
        key = (*built, kernel.mode, kernel.num_warps, kernel.reason)
        if first := merged.get(key):
            counts = {name: getattr(first, name) + getattr(kernel, name) for name in ("builds", "device_builds")}
            kernel = (first if first.profile or not kernel.profile else kernel).model_copy(update=counts)
        merged[key] = kernel
    return tuple(merged.values())


def merge_memory(records: Iterable[MemoryReport]) -> tuple[MemoryReport, ...]:
    """The highest peak on each card. Processes are not added up, as each rank of a job has a card of its own."""
    merged: dict[tuple[str, int], MemoryReport] = {}
    for record in records:
        first = merged.setdefault((record.card, record.total_bytes), record)
        highest = {name: max(getattr(first, name), getattr(record, name)) for name in ("peak_bytes", "out_of_memory")}
        merged[record.card, record.total_bytes] = record.model_copy(update=highest)
    return tuple(merged.values())


def merge_reports(reports: Iterable[Report]) -> Report:
    """Combine the reports of several processes or runs. `device` and `target` are the first one's."""
    first, *_ = reports = list(reports)
    kernels = merge_kernels(kernel for report in reports for kernel in report.kernels)
    notes = tuple(dict.fromkeys(note for report in reports for note in report.notes))
    unbuilt = _without_built((kernel for report in reports for kernel in report.unbuilt), kernels)
    checked = [report.checked for report in reports if report.checked is not None]
    merged = {
        "autotuned": merge_winners(winner for report in reports for winner in report.autotuned),
        "checked": tuple(dict.fromkeys(check for each in checked for check in each)) if checked else None,
        "check_findings": tuple(dict.fromkeys(found for report in reports for found in report.check_findings)),
        "checks": tuple(dict.fromkeys(check for report in reports for check in report.checks)),
        "memory": merge_memory(record for report in reports for record in report.memory),
        "complete": all(report.complete for report in reports),
        "ranks": tuple(dict.fromkeys(rank for report in reports for rank in report.ranks)),
        "world_size": max((report.world_size or 0 for report in reports), default=0) or None,
    }
    return first.model_copy(update={"kernels": kernels, "notes": notes, "unbuilt": unbuilt, **merged})


def _without_built(candidates: Iterable[UnbuiltKernel], built: Sequence[KernelReport]) -> tuple[UnbuiltKernel, ...]:
    """Drop the candidates that were built, directly or as a function argument of another kernel."""
    files: dict[str, set[str]] = {}
    for kernel in built:
        files.setdefault(kernel.name, set()).add(kernel.location.rpartition(":")[0])
    given = {name for kernel in built for name in re.findall(r"=(\w+)", kernel.signature)}

    def was_built(kernel: UnbuiltKernel) -> bool:
        return any(_is_same_file(ran, kernel.location.rpartition(":")[0]) for ran in files.get(kernel.name, ()))

    return tuple(kernel for kernel in dict.fromkeys(candidates) if kernel.name not in given and not was_built(kernel))


def _is_same_file(ran: str, own: str) -> bool:
    """Whether the file that `ran` is the project's file `own`, an installed copy of it, or another machine's."""
    if tail := installed_path(ran):
        return own.endswith(f"/{tail}")
    if os.path.exists(ran) and os.path.exists(own):
        return os.path.samefile(ran, own)
    return f"/{own}".endswith("/" + "/".join(Path(ran).parts[-2:]).lstrip("/"))


def finding_lines(findings: Iterable[CheckFinding]) -> list[str]:
    """One message for each faulty access, however many launches it failed in."""
    first: dict[tuple[str, ...], str] = {}
    for found in findings:
        first.setdefault((found.check, found.kernel, found.location, found.argument), f"{found.message}.")
    return list(first.values())


def summary(report: Report) -> str:
    """The report's closing line: the counts of kernels, builds and spills."""
    tuned = [kernel for kernel in report.kernels if kernel.spill_bytes is not None]
    builds = sum(kernel.builds for kernel in report.kernels)
    counts = f"{_count(len(report.kernels), 'kernel')}, {_count(builds, 'build')}"
    if not tuned:
        return (
            f"{counts}. Name a target, such as bmg, to see registers and spills."
            if report.kernels
            else "No kernel ran."
        )
    before = [kernel.default_spill_bytes for kernel in tuned if kernel.default_spill_bytes]
    after = [kernel.spill_bytes for kernel in tuned if kernel.spill_bytes]
    return (
        f"{counts}. Spilling as written: {len(before)} ({sum(before)} bytes). Now: {len(after)} ({sum(after)} bytes)."
    )


def memory_lines(report: Report) -> list[str]:
    return [
        f"Peak memory: {size(each.peak_bytes)} of {size(each.total_bytes)} ({each.peak_bytes / each.total_bytes:.0%}) "
        f"on the emulated {each.card}.{' It ran out of memory.' * each.out_of_memory}"
        for each in report.memory
    ]


def compilers(report: Report) -> list[str]:
    """A line for each GPU compiler, with the targets that it built for."""
    targets: dict[str, dict[str, None]] = {}
    for kernel in report.kernels:
        if kernel.compiler and kernel.spill_bytes is not None:
            targets.setdefault(compiler_name(kernel.compiler), {})[kernel.target] = None
    return [f"Compiler for {', '.join(names)}: {compiler}" for compiler, names in targets.items()]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
