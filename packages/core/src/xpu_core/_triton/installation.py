"""Which Triton is installed. Several distributions write the folder `triton`, and the last one wins."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from xpu_core._build.keys import code_of

_INTEL = ("triton-xpu", "pytorch-triton-xpu")
_OTHERS = ("triton", "pytorch-triton", "triton-rocm", "pytorch-triton-rocm", "triton-windows")
_DEFAULT_REQUIREMENT = "triton-xpu>=3.3.0b1"
#: For when pip finds none.
WHERE_TRITON_IS = (
    "PyPI has Intel's Triton up to Python 3.12. For any Python, PyTorch's xpu build brings the current one, and needs "
    "no GPU: install that as PyTorch's site says"
)
_CLASH = "{} are both installed, and overwrite each other's files."


def _folder() -> Path | None:
    spec = importlib.util.find_spec("triton")
    return Path(spec.origin).parent if spec and spec.origin else None


def distributions() -> dict[str, str]:
    """The version of each distribution that claims the `triton` folder in use."""
    folder = _folder()
    path = [str(folder.parent)] if folder else sys.path
    return {
        name: found.version
        for name in (*_INTEL, *_OTHERS)
        for found in importlib.metadata.distributions(name=name, path=path)
    }


@dataclass(frozen=True)
class Problem:
    """What is wrong with the installed Triton, and the pip arguments that repair it, if any can."""

    text: str
    repair: tuple[tuple[str, ...], ...] = ()

    def __str__(self) -> str:
        commands = " && ".join(shlex.join(("pip", *arguments)) for arguments in self.repair)
        return f"{self.text} Run `xpu-core doctor --fix`, or: {commands}" if commands else self.text


def intel_triton_problem() -> Problem | None:
    """Why Intel's Triton cannot be used, without importing it."""
    installed, folder = distributions(), _folder()
    intel = _pins(installed, _INTEL)
    repair = _replacing(installed, intel[0] if intel else _DEFAULT_REQUIREMENT)
    if intel and len(installed) > 1:
        return Problem(_CLASH.format(_names(installed)), repair)
    if folder and (folder / "backends" / "intel" / "compiler.py").is_file():
        return None
    if intel:
        return Problem(f"{_names(installed)} has lost files, as when another Triton is uninstalled.", repair[-1:])
    if folder:
        return Problem(f"The installed Triton ({_names(installed) or folder}) has no Intel backend.", repair)
    return Problem("Intel's Triton is not installed.", repair)


def cuda_triton_problem() -> Problem | None:
    """A clash on a machine where CUDA works. There, the Triton to keep is the one that PyTorch brought."""
    installed = distributions()
    if _pins(installed, _INTEL) and (others := _pins(installed, _OTHERS)):
        return Problem(_CLASH.format(_names(installed)), _replacing(installed, others[0]))
    return None


def _names(installed: dict[str, str]) -> str:
    return " and ".join(f"{name} {version}" for name, version in installed.items())


def _pins(installed: dict[str, str], names: tuple[str, ...]) -> list[str]:
    return [f"{name}=={version}" for name, version in installed.items() if name in names]


def _replacing(installed: dict[str, str], requirement: str) -> tuple[tuple[str, ...], ...]:
    install = ("install", "--no-deps", "--force-reinstall", requirement)
    can_be_had = ("install", "--dry-run", *install[1:])  # nothing is removed that cannot be replaced
    return (can_be_had, ("uninstall", "--yes", *installed), install) if installed else (install,)


def triton_code() -> str:
    """Changes when Triton's compiler does."""
    compiler = ("__init__.py", "_C/libtriton*", "compiler/*.py", "language/**/*.py")
    return code_of("triton", *compiler, "backends/*/*.py", "backends/intel/lib/*")
