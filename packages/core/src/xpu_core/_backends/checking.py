"""Puts the checks that the config names around a kernel's launcher, and their findings into the report."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xpu_core._backends.protocol import Services
from xpu_core._model.errors import CheckError
from xpu_core._model.targets import Target
from xpu_core._model.types import Device, Launcher
from xpu_core._triton.lowering import Lowered
from xpu_core._triton.source import Source


def with_checks(
    launcher: Launcher, services: Services, source: Source, lowered: Lowered, target: Target, device: Device
) -> Launcher:
    """The launcher itself where no check is on."""
    groups = services.plugins.groups_of_checks(services.config.check, innermost=device.driver)
    for names in groups:
        kernel = _CheckedKernel(services, source, lowered, target, names)
        report = services.checked if names is groups[-1] else None  # the outermost sees every error, and once
        launcher = _Checked(services.plugins.wrap_in_check(launcher, kernel), launcher.close, report)
    return launcher


@dataclass(frozen=True)
class _Checked:
    launch: Callable[..., None]
    close: Callable[[], None]
    report: Callable[[Sequence[str], CheckError], None] | None

    def __call__(self, *args: Any) -> None:
        try:
            self.launch(*args)
        except CheckError as error:
            if self.report:  # the program may catch the error, or lose it in a thread
                self.report([error.check], error)
            raise


class _CheckedKernel:
    """Implements `CheckedKernel`, which documents it."""

    def __init__(
        self, services: Services, source: Source, lowered: Lowered, target: Target, checks: tuple[str, ...]
    ) -> None:
        self._services, self._signature = services, source.signature
        self.kernel, self.program, self.target, self.checks = source.kernel, lowered.program, target, checks
        self.config, self.note = services.config, services.note
        self.function = None if source.is_file else source.src.fn
        self.metadata: Mapping[str, Any] = lowered.metadata

    def arguments(self, values: Sequence[Any], convert: Callable[[str, Any], Any] | None = None) -> dict[str, Any]:
        return dict(zip(self._signature.names, self._signature.nest(values, convert), strict=True))

    def checked(self, checks: Sequence[str] | None = None) -> None:
        self._services.checked(self.checks if checks is None else checks, None)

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
        location = location or self.kernel.location
        error = CheckError(f"{location}: the {check} check failed in kernel {self.kernel.name}: {text}")
        error.check, error.kernel, error.location = check, self.kernel.name, location
        error.argument, error.program_id, error.offset = argument, program_id, offset
        return error
