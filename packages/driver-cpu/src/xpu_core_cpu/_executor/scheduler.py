"""The loop of one host thread. It takes programs, and gives each warp a turn up to the next barrier."""

from __future__ import annotations

from typing import Any

from xpu_core_cpu._executor import staging
from xpu_core_cpu._executor.staging import I64, Record, Value, call_at, count, give, load, repeat_while, when, where
from xpu_core_cpu._executor.state import Finding, Launch, Machine, Pause, Waiting, Warp

_PAST_THE_END = 2**63 - 1


def stage_scheduler(module: Any, name: str) -> None:
    """A function of a `Machine` that returns a `Pause`. After `OUT_OF_FUEL`, another call goes on where it stopped."""
    with staging.function(module, name, 1) as (address,):
        machine = Record(Machine, address)
        launch = Record(Launch, machine.launch)
        with when(machine.is_set_up.equals(0)):
            _set_up(machine, launch)
        with repeat_while(lambda: machine.fuel > 0):
            with when(machine.program.equals(machine.batch_end)):
                taken = staging.pointer(launch.address_of("taken"), I64)
                machine.program = Value(staging.builder().atomic_rmw("add", taken, launch.batch.ir, "monotonic"))
                machine.batch_end = machine.program + launch.batch
            with when(machine.program >= launch.limit):
                give(Pause.AT_END)
            with when(machine.is_in_program.equals(0)):
                _begin_program(machine, launch)
            _run_program(machine, launch)
            with when(Record(Finding, machine.address_of("finding")).event):
                give(Pause.FAILED)
            machine.set(program=machine.program + 1, is_in_program=0, fuel=machine.fuel - launch.operations)
        give(Pause.OUT_OF_FUEL)


def _set_up(machine: Record, launch: Record) -> None:
    for file in count(0, launch.files):
        staging.copy_bytes(machine.files + file * launch.file_bytes, launch.presets, launch.preset_bytes)
    for turn in count(0, launch.warps):
        Record(Warp, machine.warps, turn).set(
            machine=machine.address,
            index=where(launch.reverse_warps.differs(0), launch.warps - 1 - turn, turn),
            registers=machine.files + turn % launch.files * launch.file_bytes,
        )
    machine.is_set_up = 1


def _begin_program(machine: Record, launch: Record) -> None:
    row = machine.program // launch.grid_x
    machine.set(id_x=machine.program % launch.grid_x, id_y=row % launch.grid_y, id_z=row // launch.grid_y)
    machine.set(is_in_program=1, turn=0, is_waiting=0, barriers=0)
    for turn in count(0, launch.warps):
        warp = Record(Warp, machine.warps, turn)
        warp.set(
            resume=launch.code, active=(staging.integer(1) << launch.lanes) - 1, nearest=warp.address_of("waiting")
        )
        Record(Waiting, warp.nearest).place = _PAST_THE_END


def _run_program(machine: Record, launch: Record) -> None:
    with repeat_while(lambda: machine.turn < launch.warps):
        warp = Record(Warp, machine.warps, machine.turn)
        with when(warp.resume):
            operation = load(launch.table + load(warp.resume, staging.I32).to(I64))
            pause = call_at(operation, warp.address, warp.registers, warp.resume, launch.table, warp.active)
            with when(pause >= Pause.OUT_OF_FUEL):
                give(pause)
            machine.is_waiting |= pause.equals(Pause.AT_BARRIER).to(I64)
        machine.turn += 1
        with when(machine.turn.equals(launch.warps) & machine.is_waiting.differs(0)):
            machine.set(turn=0, is_waiting=0, barriers=machine.barriers + 1)
