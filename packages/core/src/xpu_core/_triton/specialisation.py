"""Triton's rule of specialisation, as Python expressions that test an argument against an example.

Triton compiles into a kernel what it sees of its arguments: their types, a None, a 1, and whether an integer or an
address is a multiple of 16. Every launch path that skips Triton's own look-up takes its tests from here.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from triton import language

from xpu_core._triton.conventions import Signature

#: Triton gives an integer the type i32, i64 or u64 by the range that it lies in. i64 has two, either side of i32's.
_INTEGER_RANGES = ((-(2**31), 2**31), (-(2**63), -(2**31)), (2**31, 2**63), (2**63, 2**64))
#: What a guard raises when an argument is of another kind altogether, such as None in the place of a tensor.
MISMATCH = (AttributeError, LookupError, TypeError, ValueError)


class Guard(NamedTuple):
    #: A Python expression.
    test: str
    #: What the build assumes, as in "is a multiple of 16". Empty if the build would be right without this test,
    #: which then only keeps out arguments for which Triton has another build.
    assumption: str = ""


class Rule:
    """The guards of one build. `name_of` gives a name under which generated code can read a value."""

    def __init__(self, signature: Signature, name_of: Callable[[Any], str]) -> None:
        self._signature, self._name_of = signature, name_of

    def for_parameter(self, param: Any, variable: str, example: Any) -> Iterator[Guard]:
        """They all hold only where Triton gives `variable` the same build as `example`.

        A tensor's guard leaves its address in a variable named `p` and the parameter's number.
        """
        if param.is_constexpr:
            return self.for_constant(variable, example)
        return self._for_value(variable, example, (param.num,), param)

    def for_constant(self, variable: str, example: Any) -> Iterator[Guard]:
        """For a value that is compiled in, or an option such as `num_warps`. Neither is True 1, nor 0.0 -0.0."""
        kind, assumption = type(example), f"is {example!r}"
        if example is None or kind is bool:
            yield Guard(f"{variable} is {example}", assumption)
            return
        yield Guard(f"type({variable}) is {self._name_of(kind)}", assumption)
        if kind is language.constexpr:
            yield from self.for_constant(f"{variable}.value", example.value)
        elif kind is float:
            yield Guard(f"{variable} is {self._name_of(example)} or {variable}.hex() == {example.hex()!r}", assumption)
        elif isinstance(example, tuple):
            yield Guard(f"len({variable}) == {len(example)}", assumption)
            for index, item in enumerate(example):
                yield from self.for_constant(f"{variable}[{index}]", item)
        else:
            yield Guard(f"{variable} == {self._name_of(example)}", assumption)

    def _for_value(self, variable: str, example: Any, path: tuple[int, ...], param: Any) -> Iterator[Guard]:
        if example is None or path in self._signature.constants:
            yield from self.for_constant(variable, example)
        elif isinstance(example, tuple):
            yield Guard(f"type({variable}) is {self._name_of(type(example))}")
            yield Guard(f"len({variable}) == {len(example)}", f"has {len(example)} items")
            for index, item in enumerate(example):
                yield from self._for_value(f"{variable}[{index}]", item, (*path, index), param)
        elif is_descriptor(example):
            dtype, shape = example.base.dtype, example.block_shape
            yield Guard(f"{variable}.base.dtype == {self._name_of(dtype)}", f"describes {dtype}")
            yield Guard(f"list({variable}.block_shape) == {list(shape)}", f"has blocks of {shape}")
        elif hasattr(example, "data_ptr"):
            same_dtype = f"{variable} is not None and {variable}.dtype == {self._name_of(example.dtype)}"
            yield Guard(same_dtype, f"is a tensor of {example.dtype}")
            address = f"(p{path[0]} := {variable}.data_ptr())"
            yield self._alignment(address, example.data_ptr(), path, "starts at a multiple of 16 bytes")
        else:
            yield from self._for_scalar(variable, example, path, param)

    def _for_scalar(self, variable: str, example: Any, path: tuple[int, ...], param: Any) -> Iterator[Guard]:
        # A parameter's annotation and `do_not_specialize` do not reach the items of a tuple.
        is_item, is_integer = len(path) > 1, isinstance(example, int) and not isinstance(example, bool)
        has_fixed_type = bool(param.annotation_type) and not is_item
        is_specialised = not param.do_not_specialize or is_item
        if not has_fixed_type or (is_specialised and not is_integer):
            yield Guard(f"type({variable}) is {self._name_of(type(example))}")
        if is_integer and not has_fixed_type:
            low, high = next((span for span in _INTEGER_RANGES if span[0] <= example < span[1]), (example, example + 1))
            yield Guard(f"{low} <= {variable} < {high}")
        if is_integer and is_specialised:
            yield self._alignment(variable, example, path, "is a multiple of 16")
            if example & 15:
                yield Guard(f"{variable} {'==' if example == 1 else '!='} 1")

    def _alignment(self, number: str, example: int, path: tuple[int, ...], assumption: str) -> Guard:
        if example & 15:
            return Guard(f"{number} & 15")
        return Guard(f"not {number} & 15", assumption if path in self._signature.aligned else "")


def is_descriptor(value: Any) -> bool:
    return hasattr(value, "block_shape")


def is_fully_known(value: Any) -> bool:
    """Whether the guards cover all that Triton reads of a value. Of a `@triton.jit` function it reads the source."""
    if isinstance(value, tuple):
        return all(map(is_fully_known, value))
    if isinstance(value, language.constexpr):
        return is_fully_known(value.value)
    return value is None or isinstance(value, int | float | str | language.dtype) or hasattr(value, "data_ptr")
