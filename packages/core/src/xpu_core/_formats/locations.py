"""What a kernel's `location` says about which kernel it is, on another machine and in a later run."""

from __future__ import annotations

import re
from typing import Protocol

#: `torch.compile` copies a user's kernel into such a file too, and so does a notebook.
_NAMED_BY_HASH = re.compile(r"/([a-z0-9]{32,}|ipykernel_\d+/\d+)\.py$")


class Located(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def location(self) -> str: ...
    @property
    def origin(self) -> str: ...


def source_file(kernel: Located) -> str:
    """Empty for a generated file, whose path changes from run to run."""
    file = kernel.location.rpartition(":")[0]
    return file if kernel.origin == "user" and not _NAMED_BY_HASH.search(file) else ""


def installed_path(file: str) -> str:
    """The path within site-packages of a file that is there."""
    _, *tails = re.split(r"/(?:site|dist)-packages/", file)
    return "".join(tails[-1:])
