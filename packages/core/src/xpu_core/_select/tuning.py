"""Whether a tuning file's entry still holds for a kernel."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path

from xpu_core._formats.compiler_names import compiler_name
from xpu_core._formats.tuning import TunedKernel, TunedWinner, TuningFile, file_of, read_tuning
from xpu_core._model.errors import BuildError, ConfigError, LimitError
from xpu_core._model.types import Kernel
from xpu_core._report.autotune import AutotuneReport
from xpu_core._select.trials import Trials

_log = logging.getLogger("xpu_core")


class Tuning:
    """The tuning file of a runtime, if it has one."""

    def __init__(self, path: Path | None) -> None:
        self._path = path and path.absolute()
        self._entries: dict[tuple[str, str, str], list[TunedKernel]] = {}
        stored = read_tuning(path) if path else TuningFile(kernels=[])
        self._winners = stored.autotuned
        for entry in stored.kernels:
            renamed = entry.model_copy(update={"compiler": compiler_name(entry.compiler)})
            self._entries.setdefault(entry.identity, []).append(renamed)

    def look_up(self, trials: Trials, kernel: Kernel) -> tuple[TunedKernel | None, list[str]]:
        """The entry that is still valid for this kernel, with its variant built; or else a note on each stale one.

        Entries of other source files are tried too, since the kernel may have moved.
        """
        entries = self._entries.get((kernel.name, kernel.signature, trials.target.name))
        if not entries or not self._path:
            return None, []
        notes, file = [], file_of(kernel, self._path)
        entries = [entry for entry in entries if entry.compiler == trials.target.compiler_version] or entries
        own = [entry for entry in entries if entry.file == file]
        for entry in [*own, *(entry for entry in entries if entry not in own)]:
            reason = _why_stale(entry, trials, kernel)
            if reason is None:
                return entry, []
            whose = f" for {entry.file}" if entry.file not in (file, "") else ""
            note = f"The tuning file's entry{whose} is stale and was ignored: {reason}."
            if (entry in own or not own) and note not in notes:
                notes.append(note)
                _log.info("%s: %s", kernel.name, note)
        return None, notes

    def winner(
        self, asked: AutotuneReport, configs: Sequence[str], *, may_be_ranked: bool
    ) -> tuple[TunedWinner | None, list[str]]:
        """The entry that names one of these configs, a timed one before a ranked one; or else why none holds."""
        entries = [each for each in self._winners if each.identity[:3] == (asked.name, asked.key, asked.target)]
        notes = []
        for entry in sorted(entries, key=lambda each: not each.timed):
            if not entry.timed and not may_be_ranked:
                continue
            if compiler_name(entry.compiler) != asked.compiler:
                reason = f"it was made with the compiler {entry.compiler}, and this is {asked.compiler}"
            elif entry.code != asked.code:
                reason = "the kernel or its list of configs has changed"
            elif entry.config not in configs:
                reason = f"{entry.config} is not among the configs that are left after pruning"
            else:
                return entry, []
            notes.append(f"The tuning file's winner for {asked.name} is stale and was ignored: {reason}.")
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
        if trials.analysis(variant).digest != entry.code:
            return "the kernel's code, or Triton's reading of it, has changed"
        spill_bytes = trials(*variant).spill_bytes
    except (ConfigError, LimitError) as error:
        return str(error)
    except BuildError as error:
        return f"its variant no longer builds ({error.cause})"
    if spill_bytes > (entry.spill_bytes or 0):
        return f"its variant now spills {spill_bytes} bytes, not {entry.spill_bytes}"
    return None
