"""What the driver declares of Level Zero, held against the installed header by the C++ compiler."""

import ctypes
import re
import subprocess

import pytest

from l0.harness.machine import current_stack
from xpu_core_l0._ze import api, loader

STRUCTURES = [
    value
    for value in vars(api).values()
    if isinstance(value, type) and issubclass(value, ctypes.Structure) and value not in (ctypes.Structure, api.Tagged)
]
PREAMBLE = """
#include <cstddef>
#include <string_view>
#include <type_traits>
#include <level_zero/ze_api.h>

template <class T> constexpr char letter = std::is_pointer_v<T> ? 'p' : sizeof(T) == 4 ? 'u' : sizeof(T) == 8 ? 'q' : 0;
template <class... T> constexpr char letters[] = {letter<T>..., 0};
template <class... T> constexpr std::string_view signature(ze_result_t (*)(T...)) { return letters<T...>; }
"""


def claims():
    for member in api.Result:
        yield f"ZE_RESULT_{member.name} == {member.value}"
    for name, member in api.Flag.__members__.items():
        yield f"ZE_{name} == {member.value}"
    for name, letters in api.FUNCTIONS.items():
        yield f'signature({name}) == "{letters}"'
    for structure in STRUCTURES:
        words = re.sub(r"(?<!^)(?=[A-Z])", "_", structure.__name__).lower()
        c_type = f"ze_{words}_t"
        yield f"sizeof({c_type}) == {ctypes.sizeof(structure)}"
        fields = list(structure._fields_)
        if issubclass(structure, api.Tagged):
            yield f"ZE_STRUCTURE_TYPE_{words.upper()} == {structure().stype}"
            fields += api.Tagged._fields_
        for name, _ in fields:
            field = getattr(structure, name)
            yield f"offsetof({c_type}, {name}) == {field.offset} && sizeof({c_type}::{name}) == {field.size}"


def compile_errors(statements):
    source = PREAMBLE + "".join(f"static_assert({statement});\n" for statement in statements)
    command = ["c++", "-std=c++17", "-fsyntax-only", f"-I{current_stack().root / 'usr/include'}", "-xc++", "-"]
    return subprocess.run(command, input=source, capture_output=True, text=True).stderr


def test_every_structure_constant_and_function_matches_the_header():
    statements = list(claims())
    assert len(statements) > 200
    assert compile_errors(statements) == ""


@pytest.mark.parametrize("wrong", ['signature(zeInit) == "q"', "sizeof(ze_kernel_desc_t) == 24"])
def test_a_wrong_declaration_would_be_noticed(wrong):
    assert "static assertion failed" in compile_errors([wrong])


def test_status_codes_have_names():
    assert str(loader.ZeError("zeKernelCreate", 0x78000011)) == (
        "zeKernelCreate returned ZE_RESULT_ERROR_INVALID_KERNEL_NAME (0x78000011)"
    )
    assert "0x7800ffff" in str(loader.ZeError("zeInit", 0x7800FFFF))
