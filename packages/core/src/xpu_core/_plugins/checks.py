"""What a plugin gives to `xpu_checks`, and what its check is told about each kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol

from xpu_core._config.model import Config
from xpu_core._model.errors import CheckError
from xpu_core._model.targets import Target
from xpu_core._model.types import Build, Kernel, Launcher, Program


class CheckedKernel(Protocol):
    """A kernel that has been loaded on the CPU device, and the check's way into the report."""

    kernel: Kernel
    program: Program
    #: The GPU for which the kernel was built, or the CPU where no target is named.
    target: Target
    config: Config
    #: The `triton.jit` function, or None for a kernel from a file of IR.
    function: Any
    #: Triton's metadata of the build.
    metadata: Mapping[str, Any]
    #: The names in the `check` setting that this call of `wrap` is to serve.
    checks: tuple[str, ...]

    def arguments(self, values: Sequence[Any], convert: Callable[[str, Any], Any] | None = None) -> dict[str, Any]:
        """The function's arguments by name, constants included, from the flat values that a launcher gets.

        `convert(type, value)` replaces each that is neither a constant nor a tuple. `type` is Triton's, as `*fp32`.
        """

    def location(self, file: str, line: int) -> str:
        """`file:line` for a debug line of `program`, whose source may have moved. For line 0, it is the kernel's."""

    def with_filled_lanes(self) -> tuple[Build, list[tuple[str, int]]] | None:
        """Another build, and the location and column of each load that has a mask and no `other`. None if none has.

        The build takes two more integers: bits for the masked-off lanes, and the number of the load that gets them, or
        -1 for all. The other loads get zeros.
        """

    def checked(self, checks: Sequence[str] | None = None) -> None:
        """Record that these checks, or all of `self.checks`, have seen a launch. A run in which none has, fails."""

    def note(self, text: str) -> None:
        """Add a sentence to the report's notes, such as why a launch could not be checked."""

    def error(
        self,
        check: str,
        text: str,
        *,
        location: str | None = None,
        argument: str = "",
        program_id: tuple[int, int, int] = (0, 0, 0),
        offset: int = 0,
    ) -> CheckError:
        """The error to raise for a finding. `location` is `file:line`, and is by default the kernel's."""


@dataclass(frozen=True)
class Check:
    """A check that the `check` setting can name.

    `wrap(launcher, kernel)` is called once for each kernel. It returns the function that takes the launcher's place,
    with the same arguments. A `CheckError` that this raises goes into the report, even if the program catches it.
    Checks that have one and the same `wrap` share one call of it, so that they can share a run of the kernel.
    """

    wrap: Callable[[Launcher, CheckedKernel], Callable[..., None]]
    _: KW_ONLY
    #: Whether `check="all"` includes it.
    in_all: bool = True
