"""From a zebin to its profile: the hooks `xpu_disassemble` and `xpu_profile`, behind the cache."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from xpu_core._backends.protocol import Services
from xpu_core._build.cache import Entry
from xpu_core._build.keys import code_of, key_of
from xpu_core._formats.zebin import MAGIC, read_zebin
from xpu_core._model.errors import MissingComponentError
from xpu_core._model.types import Build, Kernel, MachineCode
from xpu_core._report.profile import Profile


class Profiler:
    """Its methods raise `MissingComponentError`, `FormatError` or `BuildError` where the code cannot be read."""

    def __init__(self, services: Services) -> None:
        self._plugins, self._config, self._cache = services.plugins, services.config, services.cache
        owners = [*self._plugins.implementing("xpu_disassemble"), *self._plugins.implementing("xpu_profile")]
        self._key = key_of(code_of("xpu_core"), self._plugins.key_of(owners, self._config))

    def of_build(
        self, kernel: Kernel, source_key: str, build: Build, features: frozenset[str], ttgir: Callable[[], str]
    ) -> Profile:
        def make() -> Entry:
            code = self._disassemble(build.binary, features)[build.program.name]
            code = replace(code, location=kernel.location, program=build.program, ttgir=ttgir())
            return None, self._plugins.profile(code, self._config).model_dump_json().encode()

        key = key_of(self._key, source_key, kernel.location, build.binary, features)
        return Profile.model_validate_json(self._cache.fetch("profile", key, make)[1])

    def of_zebin(self, binary: bytes, features: frozenset[str]) -> dict[str, Profile]:
        """The profile of each kernel in the file, by its name."""
        kernels = self._disassemble(binary, features)
        # The debug lines of several kernels in one file cannot be told apart.
        codes = (replace(code, by_line=len(kernels) == 1) for code in kernels.values())
        return {code.name: self._plugins.profile(code, self._config) for code in codes}

    def spills_in_loop(self, build: Build) -> bool:
        def make() -> Entry:
            code = replace(self._disassemble(build.binary, frozenset())[build.program.name], by_line=False)
            findings = self._plugins.profile(code, self._config).findings
            return any(finding.kind == "spill" and finding.in_loop for finding in findings), b""

        return bool(self._cache.fetch("fact", key_of("spills in loop", self._key, build.binary), make)[0])

    def _disassemble(self, binary: bytes, features: frozenset[str]) -> dict[str, MachineCode]:
        if not binary.startswith(MAGIC):
            raise MissingComponentError(
                "Triton's own driver keeps the machine code. `xpu-core doctor` tells why xpu-core's is not in use"
            )
        listings = self._plugins.disassemble(binary, self._config)
        return {
            kernel.name: MachineCode(
                name=kernel.name,
                binary=binary,
                listing=listings.get(kernel.name, ""),
                spill_bytes=kernel.spill_bytes,
                features=features,
            )
            for kernel in read_zebin(binary)
            if not kernel.name.startswith("Intel_Symbol_Table")
        }
