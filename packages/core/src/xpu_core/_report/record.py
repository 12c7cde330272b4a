"""A decision as a record of the report, with advice on what to try next."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from xpu_core._report.model import KernelReport

if TYPE_CHECKING:
    from xpu_core._selection import Decision
    from xpu_core._toolchain import Artifact
    from xpu_core._trials import Trials

_log = logging.getLogger("xpu_core")


def make_record(trials: Trials, decision: Decision, device_builds: int, note: str) -> KernelReport:
    kernel, target, artifact = trials.source.kernel, trials.target, trials.artifact(decision.variant)
    build, on_gpu = artifact.build, target.kind != "cpu"
    notes = [*decision.notes, *filter(None, [note])]
    if artifact.asserts_dropped:
        notes.append(f"Device asserts were dropped for {target.name}, whose compiler cannot build them.")
    if artifact.lowered.stock_features:
        notes.append(f"This Triton cannot write {target.name}'s newest instructions for it, so it has general ones.")
    record = KernelReport(
        name=kernel.name,
        target=target.name,
        location=kernel.location,
        signature=kernel.signature,
        origin=kernel.origin,
        mode=decision.variant.mode if on_gpu else "default",
        grf=(build.registers or None) if on_gpu else None,
        num_warps=build.num_warps,
        sub_group_size=build.sub_group_size,
        spill_bytes=build.spill_bytes if on_gpu else None,
        default_spill_bytes=decision.default_spill_bytes,
        local_memory_bytes=build.program.local_memory_bytes,
        occupancy=build.occupancy if on_gpu else None,
        builds=trials.builds,
        device_builds=device_builds,
        build_seconds=round(sum(trial.build_seconds or 0 for trial in decision.trials), 3),
        decided_by=decision.decided_by,
        reason=decision.reason,
        advice=_advice(artifact, decision) if on_gpu else "",
        notes=tuple(notes),
        trials=tuple(decision.trials),
        code=artifact.lowered.digest,
        compiler=target.compiler_version,
    )
    figures = f"{record.grf} registers, spills {record.default_spill_bytes} -> {record.spill_bytes} bytes, " * on_gpu
    what = " ".join([f"{figures}{record.num_warps} warps ({record.decided_by}: {record.reason}).", *notes])
    _log.debug("%s on %s: %s", record.name, record.target, what)
    return record


def _advice(artifact: Artifact, decision: Decision) -> str:
    build, target = artifact.build, artifact.target
    searched = decision.decided_by in ("fit", "measure", "tuning file")
    if decision.decided_by == "measure" and build.spill_bytes:
        return "No variant with fewer spills was faster. Smaller blocks might be."
    if build.spill_bytes and not searched and not artifact.lowered.warp_bound:
        return "Try the fit policy, which adds warps; or make the blocks smaller."
    if build.spill_bytes:
        return "Halve the largest block and loop over it, or keep fewer tensors alive across a reduction."
    if target.kind == "intel" and build.registers > int(target.grf_modes[0]) and not searched:
        if decision.decided_by in ("kernel", "config"):
            return "Drop grf_mode and see whether it is needed: more registers mean fewer threads."
        return "The fit policy may keep the smaller register mode, and its occupancy, by adding warps."
    return ""
