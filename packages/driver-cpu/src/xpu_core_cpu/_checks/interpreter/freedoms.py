"""Watches an interpreted launch for operations whose result Triton's language leaves open.

Where a kernel has one, a compiler and the interpreter may differ with neither at fault.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy
import triton.language as tl
from triton.runtime import interpreter

from xpu_core_cpu._checks.interpreter.arithmetic import data_of
from xpu_core_cpu._checks.interpreter.reductions import is_commutative


@dataclass
class Freedoms:
    #: What the kernel does that is undefined, or that breaks a promise. Each completes "The kernel ...".
    undefined: set[str] = field(default_factory=set)
    #: Whether atomics update one address from two programs, and from two elements of one operation.
    programs_contend: bool = False
    elements_contend: bool = False
    #: Whether any of those is an exchange, whose order decides what is left in memory.
    has_exchange: bool = False


def watch() -> Freedoms:
    """The result fills as the kernel runs."""
    found, builder = Freedoms(), interpreter.interpreter_builder

    def forbid(owner: Any, names: str, is_undefined: Callable[..., Any], what: str) -> None:
        def note(*arguments: Any, **options: Any) -> None:
            if numpy.any(is_undefined(*arguments, **options)):
                found.undefined.add(what)

        for name in names.split():
            _before(owner, name, note)

    divisions, shifts = "create_sdiv create_udiv create_srem create_urem", "create_shl create_lshr create_ashr"
    forbid(builder, divisions, lambda left, right: right.data == 0, "divides an integer by zero")
    forbid(builder, shifts, _shifts_too_far, "shifts an integer by its width or more")
    forbid(builder, "create_fp_to_si create_fp_to_ui", _overflows, "casts a float to an integer that cannot hold it")
    forbid(builder, "create_reshape", lambda value, shape, reorders: reorders, "lets tl.reshape reorder its elements")
    forbid(builder, "create_cat", lambda *values: True, "lets tl.cat reorder its elements")
    for name, is_false in (("multiple_of", _no_multiple), ("max_contiguous", _gaps), ("max_constancy", _changes)):
        forbid(tl, name, functools.partial(_is_false_hint, is_false), f"gives tl.{name} a hint that is false")
    for owner in (tl, tl.core, tl.tensor):
        forbid(
            owner,
            "reduce",
            lambda *a, **k: not is_commutative(*a, **k),
            "reduces with a function that depends on the order",
        )
    _watch_atomics(found, builder)
    return found


def _before(owner: Any, name: str, observe: Callable[..., None]) -> None:
    operation = getattr(owner, name)

    def observed(*arguments: Any, **options: Any) -> Any:
        observe(*arguments, **options)
        return operation(*arguments, **options)

    setattr(owner, name, observed)


def _shifts_too_far(value: Any, count: Any) -> Any:
    return count.data.astype(numpy.uint64) >= 8 * value.data.itemsize


def _overflows(value: Any, kind: Any) -> Any:
    limits, whole = numpy.iinfo(interpreter._get_np_dtype(kind.scalar)), numpy.trunc(value.data.astype(float))
    return ~((limits.min <= whole) & (whole <= limits.max))


def _is_false_hint(is_false: Callable[[Any, int, int], Any], input: Any, values: Any) -> bool:
    """`is_false` takes the values with one axis last, the step between contiguous ones, and that axis's hint."""
    if not isinstance(input, tl.tensor):
        return False
    step = input.dtype.element_ty.primitive_bitwidth // 8 if input.dtype.is_ptr() else 1
    data, hints = (
        numpy.atleast_1d(data_of(input)).astype(numpy.int64),
        values if isinstance(values, list | tuple) else [values],
    )
    return any(is_false(numpy.moveaxis(data, axis, -1), step, int(hint)).any() for axis, hint in enumerate(hints))


def _no_multiple(data: Any, step: int, multiple: int) -> Any:
    """The hint is about the first element of each contiguous run."""
    starts_run = numpy.diff(data, prepend=data[..., :1]) != step
    return data[starts_run] % multiple


def _gaps(data: Any, step: int, length: int) -> Any:
    return numpy.diff(data.reshape(-1, min(length, data.shape[-1]))) != step


def _changes(data: Any, step: int, length: int) -> Any:
    return _gaps(data, 0, length)


def _watch_atomics(found: Freedoms, builder: Any) -> None:
    last_program: dict[int, Any] = {}

    def update(addresses: Any, is_exchange: bool) -> None:
        distinct = set(addresses.ravel().tolist())
        earlier = {last_program[address] for address in distinct & last_program.keys()}
        found.elements_contend |= len(distinct) < addresses.size
        found.programs_contend |= bool(earlier - {builder.grid_idx})
        found.has_exchange |= is_exchange
        if builder.grid_idx in earlier:
            found.undefined.add("has two atomics on one address, which different warps may run in either order")
        last_program.update(dict.fromkeys(distinct, builder.grid_idx))

    def modify(operation: Any, pointers: Any, value: Any, mask: Any, *order: Any) -> None:
        update(pointers.data[mask.data.astype(bool)], "XCHG" in str(operation))

    _before(builder, "create_atomic_rmw", modify)
    _before(builder, "create_atomic_cas", lambda pointers, *rest: update(pointers.data, True))
