"""The operations of register code. Each is a Python function that stages its machine code."""

from __future__ import annotations

import functools
from typing import Any

from xpu_core_cpu._executor import staging
from xpu_core_cpu._executor.binary import Form
from xpu_core_cpu._executor.operations import arithmetic, block_io, collectives, control, matrix, memory
from xpu_core_cpu._executor.operations.fused import fused
from xpu_core_cpu._executor.operations.operands import Operation

_BY_NAME: dict[str, Any] = {
    function.__name__.rstrip("_"): function
    for module in (arithmetic, block_io, collectives, control, matrix, memory)
    for function in module.OPERATIONS
}
_BY_NAME["fused"] = functools.partial(fused, _BY_NAME)


def stage_operation(form: Form, module: Any, name: str) -> None:
    with staging.function(module, name, 5) as parameters:
        operation = Operation(form, *parameters)
        _BY_NAME[form.name](operation, *form.details)
        if not staging.builder().block.is_terminated:
            operation.go_to(operation.following, operation.active)
