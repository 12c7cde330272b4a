"""Finds out which Triton is installed, without importing it.

Several distributions install into the same `triton` folder, so installing one can silently damage another.
"""

from __future__ import annotations

import importlib.metadata
import importlib.util
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from xpu_core._build.keys import code_of
from xpu_core._triton.pairing import INTEL, OLDEST_TRITON, PYPI_BETA, XPU_INDEX, Offer, is_newer, is_older, paired

#: Matches a RECORD line for one of Triton's own files. A package that only adds a backend has none.
_TRITONS_FILE = re.compile(r"^triton/(?!backends/\w+/|language/extra/\w+/)", re.MULTILINE)
_CLASH = "{} are both installed, and overwrite each other's files."
_TOO_OLD = "{} is too old: xpu-core needs Triton 3.3 or later, which goes with PyTorch 2.7 or later."


def _folder() -> Path | None:
    spec = importlib.util.find_spec("triton")
    return Path(spec.origin).parent if spec and spec.origin else None


def distributions() -> dict[str, str]:
    """The version of each distribution that has written the `triton` folder in use, Intel's first."""
    folder, found = _folder(), {}
    for site in [folder.parent] if folder else map(Path, sys.path):
        for each in map(importlib.metadata.Distribution.at, sorted(site.glob("*[Tt]riton*-info"))):
            if each.read_text("METADATA") or each.read_text("PKG-INFO"):  # an uninstall may leave the folder
                name = re.sub(r"[-_.]+", "-", each.name).lower()
                if name in INTEL or _has_tritons_files(name, each):
                    found[name] = each.version
    return {name: found[name] for name in INTEL if name in found} | found


def _has_tritons_files(name: str, distribution: importlib.metadata.Distribution) -> bool:
    """False for the metadata-only `triton` that Intel and vLLM ship to satisfy requirements on that name."""
    record = distribution.read_text("RECORD")
    if record is not None:
        return bool(_TRITONS_FILE.search(record))
    is_alias = "+xpu" in distribution.version or any(re.match("triton.xpu", n) for n in distribution.requires or ())
    return bool(re.fullmatch("(pytorch-)?triton(-rocm|-windows)?", name)) and not is_alias


@dataclass(frozen=True)
class Problem:
    """What is wrong with the installed Triton. Installing the first of `offers` that is available repairs it."""

    text: str
    offers: tuple[Offer, ...]
    #: The distributions to uninstall first.
    unwanted: tuple[str, ...] = ()

    def repair(self, offer: Offer) -> list[tuple[str, ...]]:
        """The arguments of each call of pip."""
        index = ("--index-url", offer.index_url) if offer.index_url else ()
        install = ("install", "--no-deps", "--force-reinstall", offer.requirement, *index)
        dry_run = ("install", "--dry-run", *install[1:])  # uninstall only if the replacement is available
        return [dry_run, ("uninstall", "--yes", *self.unwanted), install] if self.unwanted else [install]

    def __str__(self) -> str:
        commands = " && ".join(shlex.join(("pip", *arguments)) for arguments in self.repair(self.offers[0]))
        return f"{self.text} Run `xpu-core doctor --fix`, or: {commands}"


def intel_triton_problem() -> Problem | None:
    """Why Intel's Triton cannot be used, without importing it."""
    installed, folder = distributions(), _folder()
    intel = {name: version for name, version in installed.items() if name in INTEL}
    if intel and len(installed) > 1:
        text = _CLASH.format(_names(installed))
    elif _is_too_old(installed):
        text = _TOO_OLD.format(_names(installed))
    elif folder and (folder / "backends" / "intel" / "compiler.py").is_file():
        return None
    elif intel:
        text = f"{_names(installed)} has lost files, as when another Triton is uninstalled."
    elif folder:
        text = f"The installed Triton ({_names(installed) or folder}) has no Intel backend."
    else:
        text = "Intel's Triton is not installed."
    pair = paired()
    # A version newer than PyTorch's pair was installed on purpose, so keep it, unless there are two to choose from.
    ahead = [Offer(f"{name}=={version}", XPU_INDEX) for name, version in intel.items() if is_newer(version, pair)]
    return Problem(text, (*(ahead if len(intel) == 1 else ()), pair, PYPI_BETA), tuple(installed))


def outdated_triton() -> Problem | None:
    """An Intel Triton that works, but is older than the one that goes with PyTorch."""
    installed, pair = distributions(), paired()
    if any(name in INTEL and is_older(version, pair) for name, version in installed.items()):
        text = f"{_names(installed)} is older than {pair.requirement}, which goes with this PyTorch."
        return Problem(text, (pair,), tuple(name for name in installed if not pair.requirement.startswith(name)))
    return None


def cuda_triton_problem() -> Problem | None:
    """Why Triton cannot be used for CUDA. In a clash, the one to keep is the stock Triton that PyTorch brought."""
    installed = distributions()
    others = [Offer(f"{name}=={version}") for name, version in installed.items() if name not in INTEL]
    if 0 < len(others) < len(installed):
        return Problem(_CLASH.format(_names(installed)), (others[0],), tuple(installed))
    if _is_too_old(installed):
        return Problem(_TOO_OLD.format(_names(installed)), (Offer("triton==3.3.*"),), tuple(installed))
    return None


def _is_too_old(installed: dict[str, str]) -> bool:
    return any(Version(version).release < OLDEST_TRITON for version in installed.values())


def _names(installed: dict[str, str]) -> str:
    return " and ".join(f"{name} {version}" for name, version in installed.items())


def triton_code() -> str:
    """A hash of Triton's compiler, for cache keys."""
    compiler = ("__init__.py", "_C/libtriton*", "compiler/*.py", "language/**/*.py")
    return code_of("triton", *compiler, "backends/*/*.py", "backends/intel/lib/*")
