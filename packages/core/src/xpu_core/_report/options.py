"""The options that the command line and the pytest plugin share."""

from __future__ import annotations

import argparse
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

FINDING_KINDS = ("spill", "narrow_access", "no_dpas", "no_block_io", "layout_conversion")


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


def _option(purpose: str, **keywords: Any) -> dict[str, Any]:
    """The keywords of `add_argument`. An option that is not given is None, so that other sources can set it."""
    return {"help": purpose, "default": None, **keywords}


#: The options that set a field of `Config`, by that field's name.
SETTINGS = {
    "target": _option("a GPU to build for, such as bmg; repeatable", action="append", metavar="GPU"),
    "policy": _option("how register modes are chosen: spill, fit, measure or a plugin's", metavar="NAME"),
    "build_only": _option("launch nothing: results are undefined", action="store_true"),
    "check": _option(
        "check each launch on the CPU device: bounds, uninit, races, block_io, reference or all",
        action="append",
        metavar="LIST",
    ),
    "emulate_xpu": _option("show the target as torch.xpu, and compute on the CPU device", action="store_true"),
    "autotune": _option(
        "time no autotuned kernel: run its best-ranked config, or on the CPU device its first, or each once",
        metavar="best|first|all",
    ),
    "profile": _option("read each kernel's machine code, and show what is likely to make it slow", action="store_true"),
}
#: The options that judge or save the report.
OUTPUTS = {
    "max_spill": _option("fail if a kernel spills more", type=byte_count, metavar="BYTES"),
    "baseline": _option("fail if a kernel is worse than in this report", type=Path, metavar="FILE.json"),
    "fail_on": _option(
        f"findings that fail, or all: {', '.join(FINDING_KINDS)}", type=finding_kinds, action="extend", metavar="KINDS"
    ),
    "allow_empty": _option("let a gate pass though no kernel was built", action="store_true"),
    "report": _option("write a .json or .html report; repeatable", type=Path, action="append", metavar="FILE"),
}
