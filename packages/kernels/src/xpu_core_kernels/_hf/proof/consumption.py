"""Lets a rotary function overwrite the queries and keys of a caller that provably cannot tell.

The caller's code must be `q, k = rotate(q, k, ...)`, so that it never reads the old values again. At each call,
reference counts must then show that those two variables are all that holds them.
"""

import functools
import re
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from xpu_core_kernels._hf.leaves import tracing
from xpu_core_kernels._hf.proof.bindings import instructions, own_instructions
from xpu_core_kernels._lib.holders import is_only_holder
from xpu_core_kernels._lib.operator import is_plain

_FEWEST_BYTES = 4 * 2**20
"""Copying smaller queries takes a GPU less time than the proof takes the host."""
_HANDLERS = ("SETUP_FINALLY", "SETUP_WITH", "PUSH_EXC_INFO")
_BOOKKEEPING = ("PUSH_NULL", "PRECALL", "KW_NAMES", "NOP")


def consumes_arguments(code: CodeType, name: str) -> bool:
    """Whether each use of the global `name` is `a, b = name(a, b, ...)`, for two locals that are not parameters.

    Code that handles exceptions is refused, as a handler could read the variables after a call that failed half way.
    """
    steps = list(instructions(code))
    if any(step.opname in _HANDLERS for step in steps):
        return False
    statement = rf"global:{name} load:(\w+) load:(?!\1 )(\w+) (?:load:\w* )*call: unpack:2 store:\1 store:\2 "
    pairs = re.findall(statement, "".join(f"{kind}:{operand} " for kind, operand in _simplified(code)))
    uses = sum(step.opname == "LOAD_GLOBAL" and step.argval == name for step in steps)
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return len(pairs) == uses > 0 and not any(variable in parameters for pair in pairs for variable in pair)


def _simplified(code: CodeType) -> Iterator[tuple[str, object]]:
    """The instructions, in terms that all releases of Python share."""
    for step in own_instructions(code):
        if accesses := re.findall(r"(LOAD|STORE)_FAST(?!_AND_CLEAR)", step.opname):  # From 3.13 on, one may do two.
            variables = step.argval if len(accesses) > 1 else [step.argval]
            yield from zip(map(str.lower, accesses), variables, strict=True)
        elif step.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            yield "load", ""
        elif step.opname in ("CALL", "CALL_KW", "CALL_FUNCTION", "CALL_FUNCTION_KW"):
            yield "call", ""
        elif step.opname in ("LOAD_GLOBAL", "UNPACK_SEQUENCE"):
            yield "global" if step.opname == "LOAD_GLOBAL" else "unpack", step.argval
        elif step.opname not in _BOOKKEEPING:
            yield "other", ""


@functools.cache
def overwriting_if_private(copying: Callable[..., Any], overwriting: Callable[..., Any]) -> Callable[..., Any]:
    """A function for a caller that `consumes_arguments`, which picks one of two versions of a rotary function."""

    def when_unpacked(q: Tensor, k: Tensor, rest: tuple[Any, ...], options: dict[str, Any]) -> Iterator[Tensor]:
        # A generator runs when the caller unpacks it. By then the call's own references are gone, however many this
        # Python makes, so a tensor should have just one more than `control`: the caller's variable.
        control = object()
        is_private = sys.getrefcount(q) == sys.getrefcount(k) == sys.getrefcount(control) + 1
        is_private = is_private and is_only_holder(q) and is_only_holder(k)
        yield from (overwriting if is_private else copying)(q, k, *rest, **options)

    def call(q: Any, k: Any, *rest: Any, **options: Any) -> Any:
        if is_compiling() or tracing.is_on or not _would_gain(q, k, rest):
            return copying(q, k, *rest, **options)
        return when_unpacked(q, k, rest, options)

    return call


def _would_gain(q: Any, k: Any, rest: tuple[Any, ...]) -> bool:
    """Only heads that turn in part have anything that need not move. The tables usually come next."""
    if not (rest and type(q) is type(k) is type(rest[0]) is Tensor and q.ndim == 4 and rest[0].ndim):
        return False
    return not q.is_nested and rest[0].shape[-1] < q.shape[-1] and q.nbytes >= _FEWEST_BYTES and is_plain(q, k)
