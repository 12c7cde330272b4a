"""Generates a function that checks a kernel's arguments and launches it, as a loop over them would cost too much."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import triton

from xpu_core._triton.conventions import Signature
from xpu_core._triton.specialisation import MISMATCH, Guard, Rule

_FUNCTION = """
def launch({parameters}):
    try:
        {unpack}
    except MISMATCH:
        return {otherwise}{cases}
    return {otherwise}
"""
_CASE = """
    try:
        fits = {tests}
    except MISMATCH:
        fits = False
    if fits:
        {read_grid}
        {send}(x, y, z, {stream}, {values})
        return {result}"""


class Convention(NamedTuple):
    """How a generated function is called. Each field is Python source."""

    parameters: str
    #: Statements that put each argument in its variable: `a0` for the kernel's first parameter, and so on.
    unpack: Sequence[str]
    #: A statement that sets `x`, `y` and `z` once the arguments are accepted, unless `unpack` has set them.
    read_grid: str
    stream: str
    #: What the function returns after a launch, and for a call that no case accepts.
    result: str
    otherwise: str


class LaunchFunction:
    """One function, with a case for each build that it can launch.

    `variables` names the parameters that the caller passes. The others keep the values that `add` was given.
    """

    def __init__(self, kernel: Any, variables: Sequence[str], convention: Convention, scope: Mapping[str, Any]) -> None:
        driver = triton.runtime.driver.active
        self._kernel, self._convention, self._cases = kernel, convention, ""
        self._passed = [param for param in kernel.params if param.name in variables]
        #: The globals of the generated code.
        self.scope = {"current_stream": driver.get_current_stream, "device": driver.get_current_device(), **scope}
        self.scope["MISMATCH"] = MISMATCH
        self.function: Any = None

    def add(
        self, compiled: Any, examples: Mapping[str, Any], *, exact: bool, options: Sequence[str] = (), also: str = ""
    ) -> dict[str, list[Guard]]:
        """Launch `compiled` for arguments like `examples`, and return the guards of each by its name.

        With `exact`, the case accepts only arguments for which Triton would pick this build, and otherwise all for
        which the build is right. `options` name further examples that are read from `kwargs`. `also` is one more test.
        """
        signature = Signature(compiled.src)
        rule = Rule(signature, self._name_of)
        self.scope |= {f"a{param.num}": examples.get(param.name, param.default) for param in self._fixed()}
        guards = {
            param.name: list(rule.for_parameter(param, f"a{param.num}", examples[param.name])) for param in self._passed
        }
        guards |= {name: list(rule.for_constant(f"kwargs[{name!r}]", examples[name])) for name in options}
        guards = {name: [guard for guard in own if exact or guard.assumption] for name, own in guards.items()}
        tests = [f"({guard.test})" for own in guards.values() for guard in own]
        send, values = self._call(compiled, signature, examples, exact)
        self._name_of(compiled.run)  # the kernel stays loaded while something refers to this
        self._cases += _CASE.format(
            **self._convention._asdict(),
            tests=" and ".join([*tests, *filter(None, [also])]) or "True",
            send=self._name_of(send),
            values=", ".join(values),
        )
        self.compile()
        return guards

    def compile(self) -> None:
        """Make `function`, or give it the cases so far. It stays the same object, as callers keep it."""
        fields = self._convention._asdict() | {"unpack": "\n        ".join(self._convention.unpack)}
        source = _FUNCTION.format(**fields, cases=self._cases)
        exec(compile(source, f"<launch of {self._kernel.__name__}>", "exec"), self.scope)
        latest = self.scope.pop("launch")
        self.function = self.function or latest
        self.function.__code__ = latest.__code__

    def _fixed(self) -> list[Any]:
        return [param for param in self._kernel.params if param not in self._passed]

    def _name_of(self, value: Any) -> str:
        self.scope[name := f"c{len(self.scope)}"] = value
        return name

    def _call(
        self, compiled: Any, signature: Signature, examples: Mapping[str, Any], exact: bool
    ) -> tuple[Any, list[str]]:
        """The innermost function that launches the build, and its arguments after the grid and the stream."""
        if launcher := getattr(compiled.run, "launcher", None):
            return launcher, signature.expressions()
        values = [f"a{param.num}" for param in self._kernel.params]
        is_flat = all(expression[1:].isdecimal() for expression in signature.expressions())
        native = _native_launch(compiled, len(values)) if is_flat else None
        send, fixed = native or (compiled.run, (compiled.function, compiled.packed_metadata, None, None, None))
        for param in self._passed:
            # Given a tensor, Triton's launcher asks CUDA where it is. The guard has read its address already.
            if exact and not param.is_constexpr and getattr(examples[param.name], "is_cuda", False):
                values[param.num] = f"p{param.num} if a{param.num}.is_cuda else a{param.num}"
        return send, [*map(self._name_of, fixed), *values]


def _native_launch(kernel: Any, count: int) -> tuple[Callable[..., None], tuple[object, ...]] | None:
    """`launch` and `fixed`, for `launch(x, y, z, stream, *fixed, *arguments)` with `count` plain arguments.

    Triton wraps its launcher for CUDA in Python. That can be left out if a dry run shows that it only adds flags.
    """
    run = kernel.run
    if not inspect.isbuiltin(getattr(run, "launch", None)):
        return None
    seen: list[object] = []
    dry, values = copy.copy(run), range(16, 16 + count)
    dry.launch = lambda *args: seen.extend(args)
    dry(1, 2, 3, 0, kernel.function, kernel.packed_metadata, None, None, None, *values)
    fixed = tuple(seen[4 : len(seen) - count])
    only_flags = all(each is None or isinstance(each, int) or each is kernel.packed_metadata for each in fixed)
    return (run.launch, fixed) if only_flags and seen == [1, 2, 3, 0, *fixed, *values] else None
