"""The rules of Intel's 2D block loads, stores and prefetches. An access that breaks one has an undefined result.

They are those of SPV_INTEL_2d_block_io and cl_intel_subgroup_2d_block_io. The upper limit of the pitch is not in
either: the instruction has 24 bits for it, as for the width and the height.
"""

from __future__ import annotations

from dataclasses import dataclass

CACHE_LINE = 64
_LEAST_BYTES, _MOST = 64, 1 << 24


@dataclass(frozen=True, kw_only=True)
class BlockAccess:
    """The operands of a 2D block instruction. It moves a block of a surface, which is a row-major matrix in memory.

    None stands for an operand that is not known, and breaks no rule.
    """

    element_bytes: int
    #: The surface's address. Only its low six bits matter.
    base: int | None = None
    #: The bytes in each of the surface's rows, the number of rows, and the bytes from one row to the next.
    width: int | None = None
    height: int | None = None
    pitch: int | None = None
    #: The block's first column and its number of columns, in elements. Any row is allowed, inside the surface or not.
    column: int | None = None
    columns: int | None = None
    #: Whether all lanes of the warp execute it, and with the same operands.
    is_uniform: bool = True

    def multiples(self) -> dict[str, int]:
        """What each operand must be a multiple of, in its own unit."""
        word = max(4, self.element_bytes)
        elements = word // self.element_bytes
        return {"width": word, "pitch": 16, "column": elements, "columns": elements}

    def broken_rule(self, base_alignment: int = CACHE_LINE) -> str | None:
        """The first rule that the access breaks, in words. `base_alignment` is a target's `block_io_alignment`."""
        if not self.is_uniform:
            return "all lanes of a warp must execute it together, with the same operands"
        if self.base is not None and (excess := self.base % base_alignment):
            return f"the base must be aligned to {base_alignment} bytes, and lies {excess} bytes past that"
        for name, least, unit in (
            ("height", 1, "rows"),
            ("width", _LEAST_BYTES, "bytes"),
            ("pitch", _LEAST_BYTES, "bytes"),
        ):
            if (value := getattr(self, name)) is not None and not least <= value <= _MOST:
                return f"the surface's {name} must be from {least} to 2^24 {unit}, and is {value}"
        for name, multiple in self.multiples().items():
            if (value := getattr(self, name)) is not None and value % multiple:
                subject, unit = _IN_WORDS[name]
                return f"{subject} must be a multiple of {multiple} {unit}, and is {value}"
        if self.width is not None and self.pitch is not None and self.pitch < self.width:
            return f"the surface's pitch must be at least its width of {self.width} bytes, and is {self.pitch}"
        return None


_IN_WORDS = {
    "width": ("the surface's width", "bytes"),
    "pitch": ("the surface's pitch", "bytes"),
    "column": ("the block's column offset", "elements"),
    "columns": ("the block's width", "elements"),
}
