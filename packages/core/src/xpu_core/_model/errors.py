"""Every error that xpu-core raises. Each message names the cause and the remedy."""

from __future__ import annotations

import re
from pathlib import Path

_MAX_LINE, _MAX_MESSAGE = 1200, 16000


def printable(text: str) -> str:
    """Escape control characters, which a terminal would act on, and characters that UTF-8 cannot encode."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def _shortened(text: str, limit: int) -> str:
    """Cut from the middle, since a message has its cause at the start and its remedy at the end."""
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"


class XpuCoreError(RuntimeError):
    """The base of all errors from xpu-core and its plugins. Its text is short, and safe to show in a terminal."""

    def __str__(self) -> str:
        lines = _shortened(self._message(), _MAX_MESSAGE).expandtabs(4).split("\n")
        return printable("\n".join(_shortened(line, _MAX_LINE) for line in lines))

    def _message(self) -> str:
        return Exception.__str__(self)


class ConfigError(XpuCoreError, ValueError):
    """A setting or a kernel option is unknown or has a wrong value."""


class FormatError(XpuCoreError, ValueError):
    """A SPIR-V, zebin, report or tuning file cannot be read."""


class LimitError(XpuCoreError, ValueError):
    """A kernel or a launch asks for more than the target has: warps, registers, local memory, fp64, grid size."""


class PluginError(XpuCoreError):
    """A plugin failed to load, misspelt a hook or gave an impossible answer."""


class MissingComponentError(XpuCoreError):
    """A package, a library or a device that the request needs is absent."""


class CacheError(XpuCoreError):
    """The cache folder is unsafe to use."""


class LaunchError(XpuCoreError):
    """A driver refused to load or run a kernel."""


class ArgumentError(LaunchError, TypeError):
    """The arguments of a launch do not fit the kernel."""


class DeviceAssertError(LaunchError):
    """A `tl.device_assert` failed."""


class Fault:
    """Where a check found a fault: the fields of a `CheckError`, and of its entry in the report.

    `location` is `file:line`. `offset` counts elements from the start of the tensor that was passed as `argument`.
    """

    check: str
    kernel: str
    location: str
    argument: str
    program_id: tuple[int, int, int]
    offset: int


class CheckError(LaunchError, Fault):
    """A check found the fault that the attributes describe. The tensors that the kernel writes are not usable."""


class BuildError(XpuCoreError):
    """A compiler rejected a kernel, crashed or ran out of time.

    A driver supplies `cause` and `log`; core fills in `kernel`, `stage` and `reproducer`. `crashed` is true if the
    compiler died by itself, and `stopped` if the time limit, Ctrl-C or a kill ended it.
    """

    _LOG_LINES_SHOWN = 30
    _LOG_COLUMNS_SHOWN = 400

    def __init__(self, cause: str, *, log: str = "", crashed: bool = False, stopped: bool = False) -> None:
        super().__init__(cause)
        self.cause = cause
        self.log = log
        self.crashed = crashed
        self.stopped = stopped
        self.kernel: str | None = None
        self.stage: str | None = None
        self.reproducer: Path | None = None

    @property
    def recoverable(self) -> bool:
        """Whether the native compiler refused this variant, so that one with more registers or warps might build."""
        return not (self.crashed or self.stopped or str(self.stage).startswith("Triton"))

    def _message(self) -> str:
        lines = [f"Kernel {self.kernel} failed to build ({self.stage}): {self.cause}" if self.kernel else self.cause]
        log = self.log.strip().splitlines()
        if log:
            lines.append("Compiler log:")
            lines += [f"  {line[: self._LOG_COLUMNS_SHOWN]}" for line in log[: self._LOG_LINES_SHOWN]]
        if len(log) > self._LOG_LINES_SHOWN:
            lines.append(f"  ... and {len(log) - self._LOG_LINES_SHOWN} more lines")
        if self.reproducer:
            lines.append(f"The compiler's input and its whole log are saved in {self.reproducer}")
        return "\n".join(lines)


def overflows_scratch(error: BuildError) -> bool:
    """Whether the compiler gave up because the kernel spills more than a thread's scratch space holds."""
    return bool(re.search(r"scratch[^\n]*exceed|exceed[^\n]*scratch", f"{error.cause}\n{error.log}", re.IGNORECASE))
