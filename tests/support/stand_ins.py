"""Stand-ins for what no installable compiler does on demand."""

from types import SimpleNamespace

import xpu_core


class StandInCompiler:
    """Answers for every GPU target from a table: by mode, the spill bytes to report or an error to raise."""

    def __init__(self, outcomes):
        self.outcomes = outcomes
        self.modes = []

    @xpu_core.hookimpl
    def xpu_target(self, target):
        return target

    @xpu_core.hookimpl
    def xpu_compile(self, program, target, mode):
        if target.kind == "cpu":
            return None
        self.modes.append(mode)
        outcome = self.outcomes(program, mode) if callable(self.outcomes) else self.outcomes[mode]
        if isinstance(outcome, Exception):
            raise outcome
        if isinstance(outcome, xpu_core.NativeCode):
            return outcome
        return xpu_core.NativeCode(binary=mode.encode(), registers=int(mode), spill_bytes=outcome)


def without_native_builds(target, *, has_old_driver=False, **settings):
    """Activate the CPU device for a GPU target. It runs the SPIR-V, so the GPU's machine code is not needed.

    For a driver of long-term support, Triton uses other instructions.
    """
    compiler = StandInCompiler(lambda program, mode: 0)
    if not has_old_driver:  # the installed compiler describes the target, with its driver's version
        compiler = SimpleNamespace(xpu_compile=compiler.xpu_compile)
    return xpu_core.activate(device="cpu", target=target, plugins=[compiler], **settings)
