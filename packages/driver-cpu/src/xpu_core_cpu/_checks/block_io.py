"""Holds the 2D block accesses of a launch against the hardware's rules."""

from __future__ import annotations

from xpu_core import BlockAccess
from xpu_core_cpu._checks.launch import Launch
from xpu_core_cpu._executor.state import Access


def check(launch: Launch) -> None:
    """Raises `CheckError` for the first access of the last run that breaks one."""
    target = launch.checked.target
    for use in sorted(launch.block_uses, key=lambda use: use.program):
        site = launch.sites[use.site]
        assert site.block is not None
        access = BlockAccess(
            element_bytes=site.block.element_bytes,
            base=use.base,
            width=use.width,
            height=use.height,
            pitch=use.pitch,
            column=use.x,
            columns=site.block.width,
            is_uniform=bool(use.is_whole_warp),
        )
        if rule := access.broken_rule(target.block_io_alignment):
            operand, program = launch.operand_for(use.origin), launch.program_id(use.program)
            name = operand.name if operand else "memory"
            text = (
                f"program {program} has a 2D block {Access(site.access).name.lower()} of {name} that {target.name} "
                f"forbids: {rule}. Pad or align the tensor, or address it with a tensor of pointers"
            )
            offset = operand.offset_of(use.base - operand.start) if operand else 0
            raise launch.checked.error(
                "block_io", text, location=launch.location(site), argument=name, program_id=program, offset=offset
            )
