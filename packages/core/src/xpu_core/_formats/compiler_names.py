"""A compiler's name in stored reports and tuning files."""

from __future__ import annotations

import re

_BY_FILES = re.compile(
    r"(?:libze_intel_gpu\.so\.(?P<driver>[^,]+)|[^,]+), "
    r"libigc\.so\.(?P<version>[\d.]*\d)\S* \((?P<size>\d{1,18}) bytes\)"
)


def compiler_name(stored: str) -> str:
    """What the Level Zero driver calls it. Earlier releases stored the names of its files, and a size."""
    if not (found := _BY_FILES.fullmatch(stored)):
        return stored
    version, size = found["version"], int(found["size"])
    if version == "1.0.1" or version.count(".") < 2:
        version = f"{version.partition('.')[0]} (build {size:x})"
    return f"IGC {version}, " + (f"Level Zero driver {found['driver']}" if found["driver"] else "ocloc")
