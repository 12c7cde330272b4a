"""Converts the compiler names in older reports and tuning files to the current form, so that they compare equal."""

from __future__ import annotations

import re

_OLD_FORM = re.compile(
    r"(?:libze_intel_gpu\.so\.(?P<driver>[^,]+)|[^,]+), "
    r"libigc\.so\.(?P<version>[\d.]*\d)\S* \((?P<size>\d{1,18}) bytes\)"
)


def compiler_name(stored: str) -> str:
    """The name as driver-l0's `stack.version` writes it. The old form has library file names and a file size."""
    if not (found := _OLD_FORM.fullmatch(stored)):
        return stored
    version, size = found["version"], int(found["size"])
    if version == "1.0.1" or version.count(".") < 2:
        version = f"{version.partition('.')[0]} (build {size:x})"
    return f"IGC {version}, " + (f"Level Zero driver {found['driver']}" if found["driver"] else "ocloc")
