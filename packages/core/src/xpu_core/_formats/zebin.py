"""A reader for zebin, the ELF container of Intel's GPU code, whose `.ze_info` section describes each kernel in YAML."""

from __future__ import annotations

import io
import re
from dataclasses import dataclass
from typing import Any

from xpu_core._model.errors import FormatError

MAGIC = b"\x7fELF"
MAX_BYTES = 256 << 20
_MAX_INFO_BYTES = 8 << 20
_MAX_SECTIONS = 1 << 14
_MAX_DEPTH = 16
_SECTION_ZE_INFO = 0xFF000011
#: An ELF note: the sizes of its owner and its value, its type, the owner and the value.
_PRODUCT_NOTE = re.compile(rb"\x08\0\0\0\x04\0\0\0\x06\0\0\0IntelGT\0(.{4})", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class ZebinKernel:
    """What the compiler recorded of one kernel.

    `spill_bytes` is per hardware thread. Older compilers record only the scratch space that holds the spills, which is
    rounded up to a power of two.
    """

    name: str
    registers: int
    sub_group_size: int
    spill_bytes: int
    local_memory_bytes: int


def read_zebin(data: bytes) -> tuple[ZebinKernel, ...]:
    """List the kernels in a zebin of at most 256 MiB. Raises `FormatError` if it is damaged."""
    if len(data) > MAX_BYTES:
        raise FormatError(f"The zebin has {len(data)} bytes; the limit is {MAX_BYTES}")
    if data[:4] != MAGIC:
        raise FormatError("Not a zebin: it must begin with ELF's magic number")
    info = _parse(_info_section(data))
    try:
        return tuple(_kernel(entry) for entry in info["kernels"])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise FormatError(f"Damaged zebin: .ze_info lacks a field or has a wrong one ({error!r:.100})") from None


def ip_version(data: bytes) -> str | None:
    """The IP version of the GPU that a zebin was built for, such as `20.1.0`, if the compiler recorded it."""
    if not (found := _PRODUCT_NOTE.search(data)):
        return None
    packed = int.from_bytes(found[1], "little")
    return f"{packed >> 22}.{packed >> 14 & 0xFF}.{packed & 0x3F}"


def _info_section(data: bytes) -> bytes:
    from elftools.elf.elffile import ELFFile  # imported late, to keep start-up fast

    try:
        elf = ELFFile(io.BytesIO(data))
        count, first, step = elf.num_sections(), elf["e_shoff"], elf["e_shentsize"]
        if count > _MAX_SECTIONS or first + count * step > len(data):
            raise ValueError("the section table runs past the end of the file")
        # Parse only the headers: pyelftools' section objects would trust damaged sizes and links.
        size = elf.structs.Elf_Shdr.sizeof()
        headers = [elf.structs.Elf_Shdr.parse(data[at : at + size]) for at in range(first, first + count * step, step)]
    except Exception as error:  # pyelftools raises many types on bad input
        raise FormatError(f"Damaged zebin: {error}") from None
    for header in headers:
        if header["sh_type"] == _SECTION_ZE_INFO:
            start, size = header["sh_offset"], header["sh_size"]
            if size > _MAX_INFO_BYTES or start + size > len(data):
                raise FormatError("Damaged zebin: .ze_info has an impossible size")
            return data[start : start + size].rstrip(b"\0")
    raise FormatError("Not a zebin: this ELF file has no .ze_info section. Build it with `ocloc --format zebin`")


def _parse(text: bytes) -> Any:
    import yaml

    # Every scalar stays text, so no tag or odd number in the file gets interpreted.
    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    try:
        depth = 0
        for event in yaml.parse(text, loader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > _MAX_DEPTH or isinstance(event, yaml.AliasEvent):
                raise yaml.YAMLError("it has aliases or deep nesting, which no compiler writes")
        return yaml.load(text, loader)
    except (yaml.YAMLError, ValueError) as error:
        raise FormatError(f"Damaged zebin: .ze_info cannot be read: {error}") from None


def _kernel(entry: Any) -> ZebinKernel:
    if not isinstance(entry["name"], str):
        raise TypeError("name")
    environment = entry["execution_env"]
    scratch = sum(
        _count(buffer["size"])
        for buffer in entry.get("per_thread_memory_buffers", ())
        if buffer["type"] == "scratch" and buffer.get("slot", "0") == "0"
    )
    # Sizes of zero are omitted, so either key shows that this compiler records exact sizes.
    exact = "spill_size" in environment or "private_size" in environment
    return ZebinKernel(
        name=entry["name"],
        registers=_count(environment["grf_count"]),
        sub_group_size=_count(environment["simd_size"]),
        spill_bytes=_count(environment.get("spill_size", "0")) if exact else scratch,
        local_memory_bytes=_count(environment.get("slm_size", "0")),
    )


def _count(text: str) -> int:
    if not (text.isdecimal() and len(text) < 20):
        raise ValueError(text)
    return int(text)
