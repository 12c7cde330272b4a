"""The variables that start Intel's driver with a simulated GPU, which builds and encodes but executes nothing."""

from __future__ import annotations

import os

from xpu_core import Target


def environment(target: Target) -> dict[str, str]:
    """The driver's debug variables. They affect the whole process, so only workers get them."""
    cores_per_slice = 8 if target.cores >= 64 else min(target.cores, 4)
    return {
        "NEOReadDebugKeys": "1",
        "SetCommandStreamReceiver": "1",
        "ProductFamilyOverride": target.name,
        "HardwareInfoOverride": f"{target.cores // cores_per_slice}x{cores_per_slice}x{target.engines_per_core}",
        "AUBDumpSubCaptureMode": "2",
        "AUBDumpCaptureFileName": os.devnull,
        # Current drivers crash in simulation without these two.
        "UseAubStream": "0",
        "UseExternalAllocatorForSshAndDsh": "0",
    }


def is_on() -> bool:
    """Whether this process was started with a simulated GPU."""
    return os.environ.get("NEOReadDebugKeys") == "1" and os.environ.get("SetCommandStreamReceiver") == "1"  # noqa: SIM112
