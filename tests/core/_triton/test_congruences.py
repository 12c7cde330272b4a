"""What is proved of integers must hold of the values that they really take."""

import operator

from hypothesis import given
from hypothesis import strategies as st

from xpu_core._triton.ir.congruences import Congruence, operand_facts
from xpu_core._triton.ir.parser import functions_of, parse

_small = st.integers(-99, 99)
#: A congruence, with one value that it holds of.
members = st.builds(
    lambda rest, modulus, n: (Congruence(rest, modulus), rest + modulus * n), _small, st.integers(0, 64), _small
)


def holds(congruence, value):
    return Congruence(value, congruence.modulus) == congruence


@given(members, members, st.integers(1, 16))
def test_arithmetic_is_sound(left, right, divisor):
    for operation in (operator.add, operator.mul):
        assert holds(*map(operation, left, right))
    assert holds(left[0] // divisor, left[1] // divisor)
    assert all(holds(left[0] | right[0], value) for _, value in (left, right))


LOOP = """module {
  tt.func public @kernel(%x: !tt.ptr<f16> {tt.divisibility = 16 : i32}, %n: i32 {tt.divisibility = 16 : i32}, %m: i32) {
    %two = arith.constant 2 : i32
    %step = arith.constant 24 : i32
    %low = arith.constant -32 : i32
    %last = scf.for %i = %n to %m step %step iter_args(%at = %two) -> (i32)  : i32 {
      %half = arith.divsi %i, %two : i32
      %next = arith.addi %at, %step : i32
      %whole = arith.andi %m, %low : i32
      %place = tt.addptr %x, %at : !tt.ptr<f16>, i32
      test.use %i, %half, %at, %whole, %place, %m, %step
      scf.yield %next : i32
    }
    tt.return
  }
}"""


def test_what_a_loop_keeps():
    facts = operand_facts(*functions_of(parse(LOOP)))
    (used,) = (facts[operation] for operation in facts if operation.name == "test.use")
    expected = [(0, 8), (0, 4), (2, 24), (0, 32), (4, 16), (0, 1), (24, 0)]
    assert [fact.number for fact in used] == [Congruence(*each) for each in expected]
