"""Puts the checks that the config names around a kernel's launcher, and their findings into the report."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xpu_core._backends.protocol import Services
from xpu_core._backends.spirv import SpirvArtifact
from xpu_core._model.errors import CheckError
from xpu_core._model.types import Build, Device, Kernel, Launcher
from xpu_core._model.variants import Variant
from xpu_core._triton.ir import masked_lanes
from xpu_core._triton.lowering import Lowered, lower
from xpu_core._triton.source import Source


def with_checks(
    launcher: Launcher,
    services: Services,
    source: Source,
    chosen: SpirvArtifact,
    device: Device,
    build_for_device: Callable[[Lowered], Build],
) -> Launcher:
    """The launcher itself where no check is on."""
    groups = services.plugins.groups_of_checks(services.config.check, innermost=device.driver)
    for names in groups:
        kernel = _CheckedKernel(services, source, chosen, names, build_for_device)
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
        self,
        services: Services,
        source: Source,
        chosen: SpirvArtifact,
        checks: tuple[str, ...],
        build_for_device: Callable[[Lowered], Build],
    ) -> None:
        self._services, self._source, self._signature = services, source, source.signature
        self._chosen, self._build_for_device, lowered = chosen, build_for_device, chosen.lowered
        self.kernel, self.program, self.target, self.checks = source.kernel, lowered.program, chosen.target, checks
        self.config, self.note = services.config, services.note
        self.function = None if source.is_file else source.src.fn
        self.metadata: Mapping[str, Any] = lowered.metadata

    def arguments(self, values: Sequence[Any], convert: Callable[[str, Any], Any] | None = None) -> dict[str, Any]:
        return dict(zip(self._signature.names, self._signature.nest(values, convert), strict=True))

    def location(self, file: str, line: int) -> str:
        return self._locate(file, line, self._chosen.lowered)

    def _locate(self, file: str, line: int, lowered: Lowered) -> str:
        """A build may have been cached while its source lay elsewhere."""
        if not line:
            return self.kernel.location
        home = self.kernel.location.rpartition(":")[0]
        relative = os.path.relpath(file or ".", os.path.dirname(lowered.file) or ".")
        moved = os.path.normpath(os.path.join(os.path.dirname(home), relative))
        return f"{home if file == lowered.file else moved if os.path.isfile(moved) else file}:{line}"

    def with_filled_lanes(self) -> tuple[Build, list[tuple[str, int]]] | None:
        source, chosen, services = self._source, self._chosen, self._services
        if not masked_lanes.bare_loads(chosen.lowered.texts().get("ttir", "")):
            return None
        if source.ir_override:
            self.note(
                f"The masked-off lanes of kernel {self.kernel.name} are not checked: "
                f"{source.ir_override} decides its code."
            )
            return None
        variant = Variant(chosen.build.mode, chosen.build.num_warps, chosen.build.sub_group_size)
        aliasing = chosen.lowered.aliasing
        lowered = lower(
            source, chosen.target, variant, aliasing, services.cache, services.workers, fills_masked_lanes=True
        )
        loads = masked_lanes.bare_loads(lowered.texts()["ttir"])
        return self._build_for_device(lowered), [
            (self._locate(file, line, lowered), column) for file, line, column in loads
        ]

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
        return _finding(check, self.kernel, text, location or self.kernel.location, argument, program_id, offset)


def unchecked_kernel(check: str, kernel: Kernel, cause: str) -> CheckError:
    return _finding(check, kernel, f"it could not be run, as {cause}", kernel.location, "", (0, 0, 0), 0)


def _finding(
    check: str, kernel: Kernel, text: str, location: str, argument: str, program_id: tuple[int, int, int], offset: int
) -> CheckError:
    error = CheckError(f"{location}: the {check} check failed in kernel {kernel.name}: {text}")
    error.check, error.kernel, error.location = check, kernel.name, location
    error.argument, error.program_id, error.offset = argument, program_id, offset
    return error
