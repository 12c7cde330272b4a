"""A decision as a record of the report, with advice on what to try next."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from xpu_core._backends.protocol import Artifact
from xpu_core._model.errors import BuildError, FormatError, MissingComponentError, printable
from xpu_core._report.model import KernelReport
from xpu_core._select.selection import Decision
from xpu_core._select.trials import Trials

_log = logging.getLogger("xpu_core")


def make_record(
    trials: Trials, decision: Decision, device_builds: int, note: str, ops: Sequence[str] | None
) -> KernelReport:
    """The report's record of a decision. `ops` names the fused operators for the profile; None skips profiling."""
    kernel, target, artifact = trials.source.kernel, trials.target, trials.artifact(decision.variant)
    chosen = trials.report(decision.variant)
    notes = [*decision.notes, *filter(None, [note]), *artifact.notes]
    if decision.provisional:
        notes.append("A trial's compiler died or was stopped, so this decision is neither cached nor saved.")
    profile = None
    if ops is not None:
        try:
            profile = trials.profile(decision.variant).model_copy(update={"ops": tuple(ops)})
        except (BuildError, FormatError, MissingComponentError) as error:
            notes.append(f"It has no profile: {error}.")
    record = KernelReport(
        name=kernel.name,
        target=target.name,
        location=kernel.location,
        signature=kernel.signature,
        origin=kernel.origin,
        mode=chosen.mode,
        grf=chosen.grf or None,
        num_warps=chosen.num_warps,
        sub_group_size=chosen.sub_group_size,
        spill_bytes=chosen.spill_bytes,
        default_spill_bytes=decision.default_spill_bytes,
        local_memory_bytes=artifact.build.program.local_memory_bytes,
        occupancy=chosen.occupancy,
        builds=trials.builds,
        device_builds=device_builds,
        build_seconds=round(sum(trial.build_seconds or 0 for trial in decision.trials), 3),
        decided_by=decision.decided_by,
        reason=decision.reason,
        advice=_advice(artifact, decision),
        notes=tuple(notes),
        trials=tuple(decision.trials),
        provisional=decision.provisional,
        code=artifact.analysis.digest,
        compiler=target.compiler_version,
        profile=profile,
    )
    figures = (
        f"{record.grf} registers, spills {record.default_spill_bytes} -> {record.spill_bytes} bytes, " * target.is_gpu
    )
    what = " ".join([f"{figures}{record.num_warps} warps ({record.decided_by}: {record.reason}).", *notes])
    _log.debug("%s on %s: %s", printable(record.name), record.target, printable(what))
    return record


def _advice(artifact: Artifact, decision: Decision) -> str:
    build, target = artifact.build, artifact.target
    searched, timed = decision.searched, any(trial.time_ms for trial in decision.trials)
    if timed and build.spill_bytes:
        return "No variant with fewer spills was faster. Smaller blocks might be."
    if build.spill_bytes and not searched and not artifact.analysis.warp_bound:
        return "Try the fit policy, which adds warps; or make the blocks smaller."
    if build.spill_bytes:
        return "Halve the largest block and loop over it, or keep fewer tensors alive across a reduction."
    if not target.modes_are_caps and build.registers > int(target.grf_modes[0]) and not searched:
        if decision.decided_by in ("kernel", "config"):
            return "Drop grf_mode and see whether it is needed: more registers mean fewer threads."
        return "The fit policy may keep the smaller register mode, and its occupancy, by adding warps."
    return ""
