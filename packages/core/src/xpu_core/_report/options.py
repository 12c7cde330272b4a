"""What the command line and the pytest plugin share in reading their options."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from typing import Any

AUTOTUNE_HELP = "on the CPU device, run the first config of an autotuned kernel, or each once"
BUILD_ONLY_HELP = "launch nothing: results are undefined"
CHECK_HELP = "check each launch on the CPU device: bounds, uninit, races, reference or all"
EMULATE_HELP = "show the target to the program as torch.xpu, and compute on the CPU device"


def given_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were given, with the values of a repeated one joined."""
    given = {name: value for name, value in options.items() if value is not None}
    return {name: ",".join(value) if isinstance(value, list) else value for name, value in given.items()}


def byte_count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of bytes, 0 or more")
    return int(text)
