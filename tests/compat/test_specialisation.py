"""Our one statement of Triton's rule of specialisation, against the installed Triton's own. Nothing is compiled."""

import collections
import itertools

import pytest
import torch
import triton
import triton.language as tl

from xpu_core._triton.conventions import Signature
from xpu_core._triton.specialisation import MISMATCH, Rule

X = torch.zeros(64)
Pair = collections.namedtuple("Pair", "left right")
EDGES = [edge + step for edge in (0, 16, -16, 2**31, -(2**31), 2**63) for step in (-16, -1, 0, 1, 2)]
INTEGERS = [*EDGES, -(2**63), 2**64 - 1]
TENSORS = [X, X[1:], X[4:], X.half(), X.half()[4:], X.int(), torch.nn.Parameter(X)]
TUPLES = [(X, 16), (X, 17), (X, 1), (X[1:], 16), (X, 16, 16), ((X, None), 2.0), ((X, X), 2.0), Pair(X, 16)]
SCALARS = [*INTEGERS, True, False, 0.5, 1.0, 16.0]
CONSTANTS = [0, 1, True, False, 1.0, 0.0, -0.0, "1", None, tl.float32, tl.float16, (1, 2), (True, 2), tl.constexpr(1)]


def plain(value):
    pass


def wide(value: tl.int64):
    pass


def real(value: tl.float32):
    pass


def constant(value: tl.constexpr):
    pass


class CompilingError(Exception):
    pass


def tritons_source(function, value):
    def stop(src, **options):
        raise CompilingError(src)

    function.device_caches[0]  # sets `compile`
    function.compile = stop
    with pytest.raises(CompilingError) as caught:
        triton.JITFunction.run.__wrapped__(function, value, grid=(1,), warmup=True)
    return caught.value.args[0]


def holds(guards, scope):
    try:
        return all(eval(guard.test, scope) for guard in guards)
    except MISMATCH:
        return False


@pytest.mark.parametrize(
    ("function", "options", "values"),
    [
        (plain, {}, [*SCALARS, *TENSORS, *TUPLES, None]),
        (plain, {"do_not_specialize": ["value"]}, [*SCALARS, *TENSORS, *TUPLES, None]),
        (plain, {"do_not_specialize_on_alignment": ["value"]}, [*SCALARS, *TENSORS, *TUPLES, None]),
        (wide, {}, INTEGERS),
        (wide, {"do_not_specialize": ["value"]}, SCALARS),
        (real, {}, SCALARS),
        (constant, {}, CONSTANTS),
    ],
)
def test_the_guards_accept_a_value_only_if_triton_compiles_the_same_for_it(recorder, function, options, values):
    kernel, scope = triton.jit(function, **options), {}

    def name_of(value):
        scope[name := f"c{len(scope)}"] = value
        return name

    signatures = [Signature(tritons_source(kernel, value)) for value in values]
    guards = [
        list(Rule(signature, name_of).for_parameter(kernel.params[0], "a0", value))
        for signature, value in zip(signatures, values, strict=True)
    ]
    accepted = 0
    for example, other in itertools.product(range(len(values)), repeat=2):
        if holds(guards[example], scope | {"a0": values[other]}):
            accepted += 1
            assert signatures[example].describe() == signatures[other].describe(), (values[example], values[other])
        else:
            assert example != other, values[example]
    assert accepted > len(values) or function is constant
