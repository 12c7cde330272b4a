"""One call of `kernel[grid](...)`, written out as a function that serves the calls like it with no loop and no key."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from xpu_core._triton.conventions import Signature

Repeat = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]
"""From a function, a grid, arguments and keywords to the kernel that it launched, or to None for another call."""

_FUNCTION = """
def repeat(function, grid, args, kwargs):
    try:
        [{positional}] = args
        {keywords}
        if not (len(kwargs) == {count} and {tests}):
            return None
    except (AttributeError, KeyError, ValueError):
        return None
    if callable(grid):
        grid = grid({{{named}}})
    x, y, z = (grid[0], 1, 1) if len(grid) < 2 else (*grid, 1)[:3]
    launcher(x, y, z, stream(device), {values})
    return kernel
"""
_WIDTHS = ((-(2**31), 2**31), (-(2**63), -(2**31)), (2**31, 2**63), (2**63, 2**64))


def write_repeat(
    names: Sequence[str],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    is_constant: Sequence[bool],
    defaults: Mapping[str, Any],
    condition: str,
    scope: dict[str, Any],
) -> Repeat:
    """The function for calls like this one, of a kernel with parameters of these `names`.

    `scope` has the `kernel`, its `launcher`, the `device`, the `stream` function, and whatever `condition` reads.
    """

    def constant(value: Any) -> str:
        scope[name := f"c{len(scope)}"] = value
        return name

    given = {name: f"v{place}" for place, name in enumerate([*names[: len(args)], *kwargs])}
    variables = list(given.values())
    tests = [_test(*each, constant) for each in zip(variables, (*args, *kwargs.values()), is_constant, strict=True)]
    arguments = [given.get(name) or constant(defaults[name]) for name in names]
    values = ", ".join(Signature(scope["kernel"].src).expressions())
    source = _FUNCTION.format(
        positional=", ".join(variables[: len(args)]),
        keywords="; ".join(f"{given[name]} = kwargs[{name!r}]" for name in kwargs),
        count=len(kwargs),
        tests=" and ".join([*tests, condition]),
        named=", ".join(f"{name!r}: {argument}" for name, argument in zip(names, arguments, strict=True)),
        values=re.sub(r"\ba(\d+)", lambda match: arguments[int(match[1])], values),
    )
    exec(compile(source, f"<launch of {scope['kernel'].name}>", "exec"), scope)
    return scope["repeat"]  # type: ignore[no-any-return]


def _test(variable: str, example: Any, is_constant: bool, constant: Callable[[Any], str]) -> str:
    """Python that holds only for values that Triton gives the same kernel as `example`."""
    kind = type(example)
    same_kind = f"type({variable}) is {constant(kind)}"
    if (kind is int and (is_constant or example == 1)) or (kind is str and is_constant):
        return f"{same_kind} and {variable} == {constant(example)}"
    if is_constant or kind is bool or example is None:
        return f"{variable} is {constant(example)}"
    if kind is float:
        return same_kind
    if kind is int:
        low, high = next(span for span in _WIDTHS if span[0] <= example < span[1])
        alignment = f"{variable} & 15 and {variable} != 1" if example & 15 else f"not {variable} & 15"
        return f"{same_kind} and {low} <= {variable} < {high} and {alignment}"
    alignment = f"{'' if example.data_ptr() & 15 else 'not '}{variable}.data_ptr() & 15"
    return f"{same_kind} and {variable}.dtype == {constant(example.dtype)} and {alignment}"
