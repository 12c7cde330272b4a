"""The check `block_io`: whether each 2D block load, store and prefetch kept to the rules of the target's hardware."""

from __future__ import annotations

from xpu_core import BlockAccess, CheckError
from xpu_core_cpu._checks.launch import BlockUse, Launch
from xpu_core_cpu._executor.state import Access

_KINDS = {Access.LOAD: "load", Access.STORE: "store", Access.PREFETCH: "prefetch"}


def check(launch: Launch) -> None:
    """Raises `CheckError` for a forbidden access of the last run. A load or a store is named before a prefetch."""
    uses = sorted(launch.block_uses, key=lambda use: (launch.sites[use.site].access == Access.PREFETCH, use.program))
    for use in uses:
        block = launch.sites[use.site].block
        assert block is not None
        access = BlockAccess(
            element_bytes=block.element_bytes,
            base=use.base,
            width=use.width,
            height=use.height,
            pitch=use.pitch,
            column=use.x,
            columns=block.width,
            is_uniform=bool(use.is_whole_warp),
        )
        if rule := access.broken_rule(launch.checked.target.block_io_alignment):
            raise _error(launch, use, rule)


def _error(launch: Launch, use: BlockUse, rule: str) -> CheckError:
    site, operand, program = launch.sites[use.site], launch.operand_for(use.origin), launch.program_id(use.program)
    access = f"a 2D block {_KINDS[Access(site.access)]}{f' of {operand.name}' if operand else ''}"
    text = f"program {program} makes {access} that {launch.checked.target.name} forbids: {rule}. {_remedy(use)}"
    return launch.checked.error(
        "block_io",
        text,
        location=launch.location(site),
        argument=operand.name if operand else "",
        program_id=program,
        offset=operand.offset_of(use.base - operand.start) if operand else 0,
    )


def _remedy(use: BlockUse) -> str:
    if use.height < 1:
        return "Skip the access where the matrix has no rows"
    if use.pitch < use.width < use.pitch + 64:
        return (
            "The width counts from the 64-byte boundary before the matrix, so start the matrix on such a boundary, or "
            "pad its rows by 64 bytes"
        )
    return "Pad the matrix, or pass its shape and strides as tl.constexpr, so that it is built without 2D blocks"
