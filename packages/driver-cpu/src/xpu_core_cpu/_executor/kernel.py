"""A loaded kernel, and the host threads that run its programs."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Sequence
from concurrent import futures
from typing import NamedTuple

from xpu_core_cpu._executor import jit
from xpu_core_cpu._executor.binary import Binary, Form
from xpu_core_cpu._executor.state import UNIFORM_BYTES, Finding, Launch, Machine, Pause, Warp

Grid = tuple[int, int, int]

_SCHEDULER = "scheduler"
#: In operations. A launch that ends within the first, about 0.1 ms, is not worth more threads. After each of the
#: second, a thread returns to Python, which can then see to Ctrl-C.
_FIRST_FUEL, _FUEL = 20_000, 2_000_000
_LINE = 64
_ACCESSES = frozenset({"load", "store", "atomic", "block_load", "block_store", "block_prefetch"})
#: Memory for machines, kept for later launches if it is no larger than this.
_spare_memory: list[ctypes.Array[ctypes.c_char]] = []
_KEPT_BYTES = 16 << 20


def objects_for(forms: Sequence[Form]) -> list[bytes]:
    from xpu_core_cpu._executor.scheduler import stage_scheduler

    return [jit.object_code(_SCHEDULER, stage_scheduler), *map(_object_for, forms)]


def _object_for(form: Form) -> bytes:
    from xpu_core_cpu._executor.operations import stage_operation

    return jit.object_code(form.symbol, functools.partial(stage_operation, form))


@functools.cache
def _helpers(process: int) -> futures.ThreadPoolExecutor:
    """A forked process gets its own."""
    return futures.ThreadPoolExecutor(os.cpu_count(), "xpu-core-cpu")


class Failure(NamedTuple):
    """Why a program stopped: the finding of a check, or else the text of a failed assert."""

    program: int
    finding: Finding | None
    message: str
    location: str


class LoadedKernel:
    def __init__(
        self, binary: Binary, arguments: int, warps: int, lanes: int, threads: int, block_alignment: int
    ) -> None:
        self.binary, self._threads = binary, threads
        #: About how many operations its launches have executed.
        self.executed = 0
        scheduler, *objects = binary.objects
        self._schedule = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(jit.address_of(_SCHEDULER, scheduler))
        addresses = [jit.address_of(form.symbol, code) for form, code in zip(binary.forms, objects, strict=True)]
        self._table = (ctypes.c_int64 * len(addresses))(*addresses)
        # Without barriers each warp ends before the next begins, so all can use the same registers.
        files, file_bytes = warps if binary.has_barriers else 1, _whole(binary.register_bytes + binary.private_bytes)
        self._launch = Launch(
            code=_address_of(binary.code),
            operations=binary.operations * warps,
            table=ctypes.addressof(self._table),
            constants=_address_of(binary.constants),
            preset_bytes=arguments * UNIFORM_BYTES + len(binary.presets),
            warps=warps,
            lanes=lanes,
            block_alignment=block_alignment,
            files=files,
            file_bytes=file_bytes,
            private_offset=binary.register_bytes,
        )
        self._local_offset = _whole(warps * ctypes.sizeof(Warp))
        self._files_offset = self._local_offset + _whole(binary.local_bytes)
        self._memory_bytes = self._files_offset + files * file_bytes + _LINE

    @functools.cached_property
    def _watched_table(self) -> ctypes.Array[ctypes.c_int64]:
        table = type(self._table)(*self._table)
        for index, form in enumerate(self.binary.forms):
            if form.name in _ACCESSES:
                watched = form._replace(is_watched=True)
                table[index] = jit.address_of(watched.symbol, _object_for(watched))
        return table

    def run(
        self,
        grid: Grid,
        arguments: Sequence[bytes],
        *,
        watch: int = 0,
        alone: bool = False,
        reverse_warps: bool = False,
    ) -> Failure | None:
        """Returns the failure of the first program that has one. `watch` is the address of a `Watch`."""
        presets = b"".join([*(argument.ljust(UNIFORM_BYTES, b"\0") for argument in arguments), self.binary.presets])
        launch, programs = Launch.from_buffer_copy(self._launch), grid[0] * grid[1] * grid[2]
        launch.grid_x, launch.grid_y, launch.grid_z = grid
        launch.presets, launch.limit = _address_of(presets), programs
        launch.batch = min(programs // (32 * self._threads) + 1, 64)
        if watch:
            launch.watch, launch.table = watch, ctypes.addressof(self._watched_table)
            launch.reverse_warps = reverse_warps
        failures: list[Failure] = []
        helpers: list[futures.Future[None]] = []
        try:
            self._work(launch, failures, None if alone else helpers)
            for helper in helpers:
                if not helper.cancel():
                    helper.result()
        except BaseException:  # after Ctrl-C too, the kernel must stop before its tensors can be freed
            launch.limit = 0
            futures.wait([helper for helper in helpers if not helper.cancel()])
            raise
        return min(failures, key=lambda failure: failure.program) if failures else None

    def _work(self, launch: Launch, failures: list[Failure], helpers: list[futures.Future[None]] | None = None) -> None:
        """Run programs until none is left. With a list of `helpers`, start some once the launch has proved long."""
        memory = self._take_memory()
        start = _whole(ctypes.addressof(memory))
        machine = Machine(ctypes.addressof(launch), start, start + self._files_offset, start + self._local_offset)
        machine.fuel = given = _FIRST_FUEL
        while (pause := self._schedule(ctypes.addressof(machine))) != Pause.AT_END:
            # A refused access may keep a program in a loop for ever, so one with a finding is not resumed.
            if pause == Pause.FAILED or machine.finding.event:
                failures.append(_failure_of(machine))
                launch.limit = min(launch.limit, machine.program)
                break
            if helpers is not None and not helpers:
                self._start_helpers(launch, failures, helpers)
            given += _FUEL - machine.fuel
            machine.fuel = _FUEL
        self.executed += given - machine.fuel
        if len(memory) <= _KEPT_BYTES:
            _spare_memory.append(memory)

    def _start_helpers(self, launch: Launch, failures: list[Failure], helpers: list[futures.Future[None]]) -> None:
        for _ in range(min(self._threads - 1, (launch.limit - launch.taken) // launch.batch)):
            try:
                helpers.append(_helpers(os.getpid()).submit(self._work, launch, failures))
            except RuntimeError:  # Python is exiting, and starts no more threads
                return

    def _take_memory(self) -> ctypes.Array[ctypes.c_char]:
        try:
            if len(memory := _spare_memory.pop()) >= self._memory_bytes:
                return memory
        except IndexError:
            pass
        return ctypes.create_string_buffer(self._memory_bytes)


def _failure_of(machine: Machine) -> Failure:
    if machine.finding.event:
        return Failure(machine.program, Finding.from_buffer_copy(machine.finding), "", "")
    message, file = (
        ctypes.string_at(at).decode(errors="replace") for at in (machine.assert_message, machine.assert_file)
    )
    return Failure(machine.program, None, message, f"{file}:{machine.assert_line}")


def _whole(size: int) -> int:
    """Rounded up to whole cache lines."""
    return size + -size % _LINE


def _address_of(data: bytes) -> int:
    return ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0
