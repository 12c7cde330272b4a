"""One config of an autotuned kernel, on its way through the pipeline."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

from xpu_core._model.configs import Workload
from xpu_core._model.errors import BuildError, LimitError, XpuCoreError
from xpu_core._model.types import Build
from xpu_core._report.autotune import ConfigReport
from xpu_core._report.profile import Profile
from xpu_core._runtime.pipeline import Pipeline
from xpu_core._triton.autotune import TritonError
from xpu_core._triton.ir.parser import UnreadableError
from xpu_core._triton.ir.workload import workload_of

if TYPE_CHECKING:
    from xpu_core._triton.autotune import Round
    from xpu_core._triton.calls import Call


class ConfigCandidate:
    """A `Candidate`. The candidates of one round share `workloads`, as warps and stages do not change a workload."""

    def __init__(
        self, round_: Round, index: int, call: Call, pipeline: Pipeline, workloads: dict[Hashable, Workload | None]
    ) -> None:
        self.index, self.label, self.pipeline = index, round_.labels[index], pipeline
        self.values: Mapping[str, Any] = round_.values[index]
        self.programs = math.prod(call.grid)
        self._trials = trials = pipeline.trials[0]
        self.num_warps, self.grf_mode = trials.num_warps, trials.grf_mode
        self._call, self._pre_hook, self._workloads = call, round_.pre_hook(index), workloads
        self._arguments = tuple(repr(each) if isinstance(each, int | float) else id(each) for each in call.values)
        self._build: Build | None = None
        #: Why it cannot run, once that is known.
        self.error: str | None = None

    def __repr__(self) -> str:
        return f"<config {self.label}>"

    @property
    def workload(self) -> Workload | None:
        key = (*self._trials.source.signature.describe(), self._call.grid, self._arguments)
        if key not in self._workloads:
            try:
                self._workloads[key] = workload_of(self._trials.front_end(), self._call.values, self._call.grid)
            except (TritonError, XpuCoreError, UnreadableError):  # building it will say what is wrong
                self._workloads[key] = None
        return self._workloads[key]

    def build(self) -> Build:
        try:
            self._build = self._trials(*self.pipeline.variant())
        except (BuildError, LimitError, TritonError) as error:
            self.error = error.cause if isinstance(error, BuildError) else _last_line(error)
            if isinstance(error, BuildError | LimitError):
                raise
            raise LimitError(self.error) from error  # a static_assert, say
        return self._build

    def profile(self) -> Profile | None:
        try:
            return self._trials.profile(self.pipeline.variant())
        except XpuCoreError:
            return None

    @property
    def launch(self) -> Hashable:
        """Equal for built configs that launch the same code on the same grid and arguments."""
        if self._build is None or not self.pipeline.is_decided:
            return self.index
        program = self._build.program
        shape = program.num_warps, program.sub_group_size, program.local_memory_bytes, self.values.get("num_ctas")
        return self._build.binary, program.spirv, shape, self._call.grid, self._arguments, id(self._pre_hook)

    def report(self, rank: int, reasons: str) -> ConfigReport:
        record = ConfigReport(config=self.label, rank=rank, reasons=reasons, error=self.error)
        if self._build is None or not self._trials.target.is_gpu:
            return record
        return record.model_copy(update={"grf": self._build.registers, "spill_bytes": self._build.spill_bytes})


def _last_line(error: Exception) -> str:
    text = getattr(error, "error_message", None) or str(error)
    return text.strip().rpartition("\n")[2] if text.strip() else type(error).__name__
