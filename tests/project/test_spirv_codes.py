"""Every SPIR-V number that a package spells out, held against the Khronos grammar."""

import enum
import json
import os
from pathlib import Path

import pytest

from xpu_core._formats import spirv
from xpu_core_cpu._translator import codes
from xpu_core_l0._build import empty_kernel

GRAMMARS = Path("/usr/include/spirv/unified1")
ENUMS = [
    value
    for module in (spirv, codes, empty_kernel)
    for value in vars(module).values()
    if isinstance(value, enum.EnumMeta) and value is not enum.IntEnum
]


@pytest.fixture(scope="module")
def khronos():
    if not GRAMMARS.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the package spirv-headers is not installed")
    core, opencl = (
        json.loads((GRAMMARS / f"{name}.grammar.json").read_bytes())
        for name in ("spirv.core", "extinst.opencl.std.100")
    )
    tables = {
        kind["kind"]: {each["enumerant"]: int(str(each["value"]), 0) for each in kind.get("enumerants", ())}
        for kind in core["operand_kinds"]
    }
    tables["Op"] = {each["opname"].removeprefix("Op"): each["opcode"] for each in core["instructions"]}
    tables["OpenClStd"] = {each["opname"]: each["opcode"] for each in opencl["instructions"]}
    return tables


def squeezed(name):
    return name.replace("_", "").lower()


@pytest.mark.parametrize("ours", ENUMS, ids=lambda each: f"{each.__module__}.{each.__name__}")
def test_the_numbers(khronos, ours):
    theirs = {squeezed(name): number for name, number in khronos[ours.__name__].items()}
    known = {name: int(number) for name, number in ours.__members__.items() if number in theirs.values()}
    assert known == {name: theirs.get(squeezed(name)) for name in known}
    newer_than_the_grammar = ours.__members__.keys() - known
    assert all(name.endswith(("_INTEL", "_EXT")) and squeezed(name) not in theirs for name in newer_than_the_grammar)
