"""Several operations as one."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

from xpu_core_cpu._executor.operations.operands import Operation, Register, element_of
from xpu_core_cpu._executor.staging import Value, where


class _Held:
    """Stands in for a register, and keeps what is written to it. The register itself is written only if it is given."""

    def __init__(self, step: Operation, register: Register | None = None) -> None:
        self._step, self._register = step, register
        self._value: Value | None = None

    def read(self, kind: str) -> Value:
        if self._value is None:
            assert self._register is not None
            return self._register.read(kind, self._step.lanes)
        value = self._value.view(element_of(kind))
        return value if value.length == self._step.lanes else value[0].repeated(self._step.lanes)

    def write(self, value: Value) -> None:
        self._value = value if value.length else value.repeated(1)
        if self._register:
            self._register.write(value)


def fused(stagers: Mapping[str, Callable[..., None]], op: Operation, *steps: Any) -> None:
    """A step has its name and details, whether it is uniform, and the numbers of its output and its inputs."""
    step: Any = copy.copy(op)
    held = {at: _Held(step, register) for at, register in enumerate(op.outputs + op.inputs)}
    for (name, *details), is_uniform, output, *inputs in steps:
        step.lanes = 1 if is_uniform else op.lanes
        step.outputs, step.inputs = [held.setdefault(output, _Held(step))], [held[at] for at in inputs]
        if name == "move":
            new, old = (each.read(*details) for each in (*step.inputs, *step.outputs))
            held[output].write(where(op.active.as_booleans(op.lanes), new, old))
        else:
            stagers[name](step, *details)
