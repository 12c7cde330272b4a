"""The variables that start Intel's driver with a simulated GPU, which builds and encodes but executes nothing."""

from __future__ import annotations

import os

#: Slices x cores x vector engines. Any other name would silently start a DG2.
_SHAPES = {"pvc": "8x8x8", "dg2": "8x4x16"}
FAMILIES = frozenset(_SHAPES)


def environment(family: str) -> dict[str, str]:
    """These are process-wide, so they go to workers only."""
    return {
        "NEOReadDebugKeys": "1",
        "SetCommandStreamReceiver": "1",
        "ProductFamilyOverride": family,
        "HardwareInfoOverride": _SHAPES[family],
        "AUBDumpSubCaptureMode": "2",
        "AUBDumpCaptureFileName": os.devnull,
    }


def is_on() -> bool:
    """Whether this process was started with a simulated GPU."""
    return os.environ.get("NEOReadDebugKeys") == "1" and os.environ.get("SetCommandStreamReceiver") == "1"  # noqa: SIM112
