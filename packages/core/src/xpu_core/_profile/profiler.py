"""From a zebin to its profile: the `xpu_disassemble` hook, behind the cache."""

from __future__ import annotations

from collections.abc import Callable

from xpu_core._build.cache import Cache, Entry
from xpu_core._build.keys import code_of, key_of
from xpu_core._config.model import Config
from xpu_core._formats.debug_lines import DebugLines, read_debug_lines
from xpu_core._formats.listing import Instruction, read_listing
from xpu_core._formats.zebin import MAGIC, read_zebin
from xpu_core._model.errors import FormatError, MissingComponentError, printable
from xpu_core._model.types import Build, Kernel
from xpu_core._plugins.manager import Plugins
from xpu_core._profile.attribution import Attribution, Place
from xpu_core._profile.findings import Evidence, find
from xpu_core._profile.lines import make_profile
from xpu_core._report.profile import Profile
from xpu_core._triton.ir.outline import Outline, outline
from xpu_core._triton.ir.parser import UnreadableError


class Profiler:
    """Its methods raise `MissingComponentError`, `FormatError` or `BuildError` where the code cannot be read."""

    def __init__(self, plugins: Plugins, config: Config, cache: Cache) -> None:
        self._plugins, self._config, self._cache = plugins, config, cache
        self._key = key_of(code_of("xpu_core"), plugins.key_of(plugins.implementing("xpu_disassemble"), config))

    def of_build(
        self, kernel: Kernel, source_key: str, build: Build, features: frozenset[str], ttgir: Callable[[], str]
    ) -> Profile:
        def make() -> Entry:
            try:
                operations = outline(ttgir(), [param.name for param in build.program.params])
            except UnreadableError as error:
                raise FormatError(f"Triton's IR for it has {error}, which this version cannot read") from None
            file, _, line = kernel.location.rpartition(":")
            instructions = self._instructions(build.binary)[build.program.name]
            debug = read_debug_lines(build.binary, [each.offset for each in instructions])
            home = Place(printable(file), int(line)) if line.isdecimal() else _first_place(debug)
            lanes = build.num_warps * build.sub_group_size
            return None, _profile(instructions, debug, operations, home, features, lanes).model_dump_json().encode()

        key = key_of(self._key, source_key, kernel.location, build.binary, features)
        return Profile.model_validate_json(self._cache.fetch("profile", key, make)[1])

    def of_zebin(self, binary: bytes, features: frozenset[str]) -> dict[str, Profile]:
        """By the kernel's name. The debug lines of several kernels cannot be told apart, so those get none."""
        kernels, profiles = self._instructions(binary), {}
        for name, instructions in kernels.items():
            debug = DebugLines("", [()] * len(instructions))
            if len(kernels) == 1:
                debug = read_debug_lines(binary, [each.offset for each in instructions])
            profiles[name] = _profile(instructions, debug, Outline([], set()), _first_place(debug), features, 1)
        return profiles

    def spills_in_loop(self, build: Build) -> bool:
        def make() -> Entry:
            instructions = self._instructions(build.binary)[build.program.name]
            return any(each.in_loop and each.kind in ("spill", "fill") for each in instructions), b""

        return bool(self._cache.fetch("fact", key_of("spills in loop", self._key, build.binary), make)[0])

    def _instructions(self, binary: bytes) -> dict[str, list[Instruction]]:
        if not binary.startswith(MAGIC):
            raise MissingComponentError(
                "Triton's own driver keeps the machine code. `xpu-core doctor` tells why xpu-core's is not in use"
            )
        listings = self._plugins.disassemble(binary, self._config)
        kernels = {}
        for kernel in read_zebin(binary):
            if kernel.name.startswith("Intel_Symbol_Table"):
                continue
            code = kernels[kernel.name] = read_listing(listings.get(kernel.name, ""))
            if not code:
                raise FormatError(f"the disassembler gave no code for {kernel.name}")
            if kernel.spill_bytes and not any(each.kind in ("spill", "fill") for each in code):
                raise FormatError(f"{kernel.name} spills with messages that this version does not know")
        return kernels


def _first_place(debug: DebugLines) -> Place:
    own = (frames[-1].line for frames in debug.frames if frames and frames[-1].file == debug.file)
    return Place(debug.file, min(own, default=0))


def _profile(
    instructions: list[Instruction], debug: DebugLines, ir: Outline, home: Place, features: frozenset[str], lanes: int
) -> Profile:
    attribution = Attribution(debug, ir, home)
    placed = attribution.place(instructions)
    evidence = Evidence(
        placed=placed, operations=ir.operations, place_of=attribution.place_of, features=features, lanes=lanes
    )
    return make_profile(placed, find(evidence), home)
