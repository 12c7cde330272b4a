"""Help texts and value parsers that the command line and the pytest plugin share."""

from __future__ import annotations

import argparse
import re
from collections.abc import Mapping
from typing import Any

FINDING_KINDS = ("spill", "narrow_access", "no_dpas", "no_block_io", "layout_conversion")
ALLOW_EMPTY_HELP = "let a gate pass though no kernel was built"
AUTOTUNE_HELP = "on the CPU device, run the first config of an autotuned kernel, or each once"
BUILD_ONLY_HELP = "launch nothing: results are undefined"
CHECK_HELP = "check each launch on the CPU device: bounds, uninit, races, reference or all"
EMULATE_HELP = "show the target to the program as torch.xpu, and compute on the CPU device"
FAIL_ON_HELP = f"findings that fail, or all: {', '.join(FINDING_KINDS)}"
PROFILE_HELP = "read each kernel's machine code, and show what is likely to make it slow"


def given_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were given, with the values of a repeated one joined."""
    given = {name: value for name, value in options.items() if value is not None}
    return {name: ",".join(value) if isinstance(value, list) else value for name, value in given.items()}


def finding_kinds(text: str) -> list[str]:
    kinds = re.split(r"[\s,]+", text.strip(" ,").lower().replace("-", "_"))
    if wrong := [kind for kind in kinds if kind not in (*FINDING_KINDS, "all")]:
        known = ", ".join(FINDING_KINDS)
        raise argparse.ArgumentTypeError(f"{wrong[0]!r:.40} is no kind of finding. Choose from {known}, or all")
    return list(FINDING_KINDS) if "all" in kinds else kinds


def byte_count(text: str) -> int:
    if not re.fullmatch(r"\d{1,18}|\d{1,3}([,_]\d{3}){1,5}", text.strip()):
        raise argparse.ArgumentTypeError(f"{text!r:.40} is not a number of bytes. Type it like 4096 or 1,000,000")
    return int(re.sub("[,_]", "", text))
