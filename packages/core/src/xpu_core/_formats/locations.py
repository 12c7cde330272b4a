"""Uses a kernel's `location` to recognise it in another run or on another machine."""

from __future__ import annotations

import re
from typing import Protocol

#: Files with generated names. `torch.compile` and notebooks copy users' kernels into such files too.
_NAMED_BY_HASH = re.compile(r"/([a-z0-9]{32,}|ipykernel_\d+/\d+)\.py$")


class Located(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def location(self) -> str: ...
    @property
    def origin(self) -> str: ...


def source_file(kernel: Located) -> str:
    """The file that defines the kernel. Empty for a generated file, whose path changes from run to run."""
    file = kernel.location.rpartition(":")[0]
    return file if kernel.origin == "user" and not _NAMED_BY_HASH.search(file) else ""


def installed_path(file: str) -> str:
    """The file's path relative to site-packages, or empty if it is not installed there."""
    _, *tails = re.split(r"/(?:site|dist)-packages/", file)
    return "".join(tails[-1:])
