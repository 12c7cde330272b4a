"""From SPIR-V or PTX to native code: the `xpu_compile` hook, behind the cache and the checks on its answer."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Callable, Iterator, Sequence

from xpu_core._backends.protocol import Artifact, Services
from xpu_core._build.cache import Entry
from xpu_core._build.keys import code_of, key_of
from xpu_core._build.reproducers import save_reproducer
from xpu_core._model.errors import BuildError, MissingComponentError, overflows_scratch
from xpu_core._model.targets import Target
from xpu_core._model.types import Build, Device, Kernel, NativeCode, Program

_SCRATCH_LIMIT_BYTES = 256 * 1024
_MATH_FUNCTION = re.compile(
    r"(?:unresolved|unimplemented|undefined|not found).*?__imf_(\w+)", re.IGNORECASE | re.DOTALL
)


class NativeCompiler:
    def __init__(self, services: Services) -> None:
        self._plugins, self._config = services.plugins, services.config
        self._cache, self._workers = services.cache, services.workers
        compilers = self._plugins.implementing("xpu_compile")
        self.key = key_of(code_of(__name__), self._plugins.key_of(compilers, self._config))

    def build(
        self, name: str, program: Program, target: Target, mode: str, on_miss: Callable[[], None], began: float = 0
    ) -> Build:
        """`on_miss` is called just before a compiler really runs. `began` is when the build did, if that is past."""

        def make() -> Entry:
            on_miss()
            start = began or time.perf_counter()
            try:
                code = self.compile(program, target, mode)
            except BuildError as error:
                error.stage = f"native code for {target.name}" + f", grf_mode {mode}" * target.is_gpu
                where = {"name": program.name, "target": target.name, "mode": mode, "compiler": target.compiler}
                how = {"flags": program.build_flags, "shape": (program.num_warps, program.sub_group_size)}
                if program.spirv:
                    save_reproducer(error, name, self._cache, "kernel.spv", program.spirv, {**where, **how})
                raise
            return [code.registers, code.spill_bytes, round(time.perf_counter() - start, 3)], code.binary

        key = key_of(self.key, program.spirv, program.ptx, program.name, program.build_flags, target, mode)
        (registers, spill_bytes, seconds), binary = self._cache.fetch("native", key, make)
        return Build(
            program=program,
            binary=binary,
            mode=mode,
            registers=registers,
            spill_bytes=spill_bytes,
            occupancy=target.occupancy(registers, program.num_warps, program.local_memory_bytes),
            build_seconds=seconds,
        )

    def compile(self, program: Program, target: Target, mode: str) -> NativeCode:
        """One uncached build."""
        try:
            code = self._plugins.compile(program, target, mode, self._config, self._workers)
        except BuildError as error:
            if overflows_scratch(error):
                error.cause = _scratch_advice(error)
            elif not error.stopped and (missing := _MATH_FUNCTION.search(error.log)):
                error.cause = _library_advice(missing[1])
            elif "does not support the following opcode" in error.log:
                error.cause = (
                    "Intel's compiler is too old for this Triton's SPIR-V. Update the GPU driver, "
                    f"or run: xpu-core compiler install ({error.cause})"
                )
            raise
        if code is None:
            raise MissingComponentError(f'No plugin builds for {target.name}. Run: pip install "xpu-core[driver]"')
        if not code.binary:
            raise BuildError("the compiler gave an empty binary. Try smaller blocks or more warps", log=code.log)
        if target.kind == "intel" and mode != "auto" and code.registers != int(mode):
            cause = f"the compiler used {code.registers} registers where {mode} were asked for. Use another grf_mode"
            raise BuildError(cause, log=code.log)
        return code


@contextlib.contextmanager
def loaded_for_a_while(
    services: Services, kernel: Kernel, artifacts: Sequence[Artifact], device: Device
) -> Iterator[list[Callable[..., None]]]:
    """A launcher for each build, closed at the end of the block."""
    with contextlib.ExitStack() as stack:
        loads = (services.plugins.launch(kernel, each.build, device, services.config) for each in artifacts)
        yield [stack.enter_context(contextlib.closing(launcher)) for launcher in loads]


def _library_advice(symbol: str) -> str:
    """Triton names functions that its own math library lacks: intel/intel-xpu-backend-for-triton#3871."""
    if symbol.startswith("powi"):
        what, remedy = "libdevice.pow with an integer exponent", "Convert it first: libdevice.pow(x, n.to(x.dtype))"
    else:
        what, remedy = f"libdevice's {symbol}", "Use another float type, or write it with tl.math's functions"
    return f"it calls {what} (__imf_{symbol}), which this Triton's math library lacks. {remedy}"


def _scratch_advice(error: BuildError) -> str:
    lines = [line for line in f"{error.cause}\n{error.log}".splitlines() if "scratch" in line.lower()]
    sizes = [int(number.replace(",", "")) for number in re.findall(r"\b\d[\d,]{4,}\b", " ".join(lines))]
    limit = min(sizes) if len(set(sizes)) > 1 else _SCRATCH_LIMIT_BYTES
    need = f"{max(sizes)} bytes" if sizes and max(sizes) > limit else "more"
    return (
        f"its spills exceed a thread's scratch space: it needs {need}, and the limit is {limit} bytes. "
        f"Use a smaller tile or more warps. ({error.cause})"
    )
