"""Intel's disassembler, through `ocloc disasm`."""

from __future__ import annotations

from pathlib import Path

from xpu_core import BuildError, MissingComponentError
from xpu_core_l0._build import ocloc
from xpu_core_l0._build import stack as stacks
from xpu_core_l0._settings import Settings


def disassemble(binary: bytes, settings: Settings, timeout_s: float) -> dict[str, str]:
    """The assembly of each kernel, by name. Any working ocloc reads any GPU's code, and every release knows `pvc`."""
    stack = next((stack for stack in stacks.allowed(settings) if not ocloc.refusal(stack, "pvc")), None)
    if stack is None:
        raise MissingComponentError(f"No compiler here has an ocloc that can disassemble. {stacks.INSTALL}")
    with ocloc.scratch_folder() as folder:
        Path(folder, "in.zebin").write_bytes(binary)
        code, output = ocloc.run(stack, ("disasm", "-file", "in.zebin", "-dump", "out"), folder, timeout_s)
        if code is None or code < 0:
            raise BuildError(f"Intel's disassembler ended early ({output.strip() or f'signal {code}'})", stopped=True)
        if code or "Error while disassembling" in output:
            said = " ".join(output.split())[:200]
            raise BuildError(f"Intel's disassembler cannot read this code, though a newer compiler's may: {said}")
        listings = Path(folder, "out").glob(".text.*.asm")
        return {path.stem.removeprefix(".text."): path.read_text(errors="replace") for path in listings}
