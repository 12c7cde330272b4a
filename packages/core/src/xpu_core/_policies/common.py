"""What the built-in policies share."""

from __future__ import annotations

from xpu_core._config.model import Config
from xpu_core._errors import BuildError, LimitError
from xpu_core._types import Build, Builder, Kernel


def threshold_bytes(kernel: Kernel, config: Config) -> int:
    own = config.for_kernel(kernel.name).spill_threshold_bytes
    return config.spill_threshold_bytes if own is None else own


def first_build(build: Builder, mode: str) -> Build | BuildError:
    """The kernel as written, or a failure that more registers or warps might cure. Any other failure is raised."""
    try:
        return build(mode)
    except BuildError as error:
        if error.crashed or error.stopped or str(error.stage).startswith("Triton"):
            raise
        return error


def later_build(build: Builder, mode: str, *shape: int) -> Build | None:
    """Another variant, or None if it cannot be had. The report keeps the reason."""
    try:
        return build(mode, *shape)
    except (BuildError, LimitError):
        return None


def spills(outcome: Build | BuildError) -> str:
    if isinstance(outcome, BuildError):
        return "fails to build"
    return f"spills {outcome.spill_bytes} bytes" if outcome.spill_bytes else "does not spill"
