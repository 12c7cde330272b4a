"""Which version of Intel's Triton goes with the installed PyTorch, and which index has it."""

from __future__ import annotations

import importlib.metadata
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

INTEL = ("triton-xpu", "pytorch-triton-xpu")
XPU_INDEX = "https://download.pytorch.org/whl/xpu"
_NIGHTLY_INDEX = "https://download.pytorch.org/whl/nightly/xpu"
#: The Triton that each release's xpu build requires. Used for PyTorch's other builds, whose metadata does not say.
_PAIRS: dict[tuple[int, ...], str] = {
    (2, 7, 0): "pytorch-triton-xpu==3.3.0",
    (2, 7): "pytorch-triton-xpu==3.3.1",
    (2, 8): "pytorch-triton-xpu==3.4.0",
    (2, 9): "pytorch-triton-xpu==3.5.0",
    (2, 10): "triton-xpu==3.6.0",
    (2, 11): "triton-xpu==3.7.0",
    (2, 12): "triton-xpu==3.7.1",
    (2, 13): "triton-xpu==3.7.2",
    (2, 14): "triton-xpu==3.8.0",
}
_NEWEST = "triton-xpu>=3.7.2"
#: The first releases that xpu-core supports.
OLDEST_TORCH, OLDEST_TRITON = (2, 7, 0), (3, 3)


class Offer(NamedTuple):
    """A requirement, and the index that has it. None means the installer's default index."""

    requirement: str
    index_url: str | None = None


PYPI_BETA = Offer("triton-xpu>=3.3.0b1")


def paired() -> Offer:
    """The Intel Triton for the installed PyTorch: the one that it requires, else from the table, else the newest."""
    try:
        torch = importlib.metadata.distribution("torch")
    except importlib.metadata.PackageNotFoundError:
        return Offer(_NEWEST, XPU_INDEX)
    version, needs = Version(torch.version), map(Requirement, torch.requires or ())
    if version.release < OLDEST_TORCH:
        return Offer(_PAIRS[OLDEST_TORCH], XPU_INDEX)
    tritons = {str(canonicalize_name(need.name)): need.specifier for need in needs}
    for name in INTEL:
        if tritons.get(name):
            return Offer(f"{name}{tritons[name]}", _NIGHTLY_INDEX if version.is_devrelease else XPU_INDEX)
    known = _PAIRS.get(version.release[:3]) or _PAIRS.get(version.release[:2])
    if not known and tritons.get("triton"):  # Intel's shares its major and minor version with stock Triton
        stock = _lowest(f"triton{tritons['triton']}")
        known = f"triton-xpu=={stock.major}.{stock.minor}.*"
    return Offer(known or _NEWEST, XPU_INDEX)


def is_older(version: str, offer: Offer) -> bool:
    return Version(version) < _lowest(offer.requirement)


def is_newer(version: str, offer: Offer) -> bool:
    return not is_older(version, offer) and not Requirement(offer.requirement).specifier.contains(version, True)


def _lowest(requirement: str) -> Version:
    return min(Version(clause.version.removesuffix(".*")) for clause in Requirement(requirement).specifier)
