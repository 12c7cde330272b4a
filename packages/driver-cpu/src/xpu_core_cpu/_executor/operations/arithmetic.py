"""Operations in which each lane computes its own result.

They compute all lanes, active or not, so none may trap. 16-bit floats are computed as float32 and rounded back. Intel's
libdevice is linked into the SPIR-V itself; the functions of OpenCL.std that it leaves over come from the C library.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from llvmlite import ir

from xpu_core_cpu._executor import staging
from xpu_core_cpu._executor.operations.operands import Operation, element_of
from xpu_core_cpu._executor.staging import F16, F32, F64, I1, I16, I32, Value, bits_of, constant, intrinsic, where


def widened(value: Value, kind: str) -> Value:
    if kind == "bf16":
        return (value.to(I32) << 16).view(F32)
    return value.to(F32) if kind == "f16" else value


def narrowed(value: Value, kind: str) -> Value:
    """From float32, to nearest with ties to even."""
    if kind == "bf16":
        return _without_low_bits(value, 16).view(I32).unsigned_shift(16).to(I16)
    return value.to(F16) if kind == "f16" else value


def _without_low_bits(value: Value, dropped: int) -> Value:
    bits = value.view(I32)
    rounded = bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1)
    return (where(value.equals(value), rounded, bits | 0x40_0000) & -(1 << dropped)).view(F32)


def _as_bits(value: Value) -> Value:
    return value.view(ir.IntType(bits_of(value.element)))


def _absolute(value: Value) -> Value:
    return intrinsic("fabs", value) if value.is_float else where(value < 0, -value, value)


def _signed_quotient(a: Value, b: Value) -> Value:
    if bits_of(a.element) <= 32:  # the CPU has no vector division of integers, and this is exact
        return (a.to(F64, signed=True) / b.to(F64, signed=True)).to(a.element, signed=True)
    return where(b.equals(-1), -a, a // where((b + 1).below(2), 1, b))


def _unsigned_quotient(a: Value, b: Value) -> Value:
    return a.unsigned_div(where(b.equals(0), 1, b))


def _shift_count(count: Value, shifted: Value) -> Value:
    """As on the GPU, a count that is too large wraps."""
    return count.to(shifted.element) & (1 << (bits_of(shifted.element) - 1).bit_length()) - 1


def _twice_as_wide(combine: Callable[[Value, Value, int], Value], signed: bool) -> Callable[[Value, Value], Value]:
    def function(a: Value, b: Value) -> Value:
        wide = ir.IntType(2 * bits_of(a.element))
        return combine(a.to(wide, signed=signed), b.to(wide, signed=signed), bits_of(a.element)).to(a.element)

    return function


def _smaller_float(a: Value, b: Value) -> Value:
    """A NaN loses against a number, and -0 is below +0."""
    return where(a.equals(b), (_as_bits(a) | _as_bits(b)).view(a.element), where((a < b) | ~b.equals(b), a, b))


def _from_libm(name: str, *arguments: Value, result: ir.Type | None = None) -> Value:
    first = arguments[0]
    symbol = name + "f" * (first.element == F32)
    results = staging.Variable(constant(first.with_element(result or first.element), 0))
    for lane in staging.count(0, first.length):
        one = staging.call(symbol, result or first.element, *(argument[lane] for argument in arguments))
        results.value = Value(staging.builder().insert_element(results.value.ir, one.ir, lane.ir))
    return results.value


def _power_of_two(x: Value) -> Value:
    """`tl.exp` becomes this, so it is computed on whole vectors. The error is below one unit in the last place."""
    if x.element == F64:
        return _from_libm("exp2", x)
    bounded = staging.minimum(staging.maximum(x, -160.0), 130.0)
    whole = intrinsic("rint", bounded)
    total = x.like(0.0)
    for power in reversed(range(8)):  # Taylor's series
        total = intrinsic("fma", total, bounded - whole, x.like(math.log(2) ** power / math.factorial(power)))
    exponent = whole.to(I32, signed=True)
    for part in (exponent >> 1, exponent - (exponent >> 1)):  # in two steps, to reach subnormal numbers
        total *= (part + 127 << 23).view(F32)
    return where(x.equals(x), total, x)


def _sin_pi(x: Value, quarter_turns: int) -> Value:
    """The angle is reduced exactly, so that the zeros are exact."""
    angle = _from_libm("remainder", x.to(F64), x.to(F64).like(2.0))
    size = _absolute(angle)
    if quarter_turns:
        return _from_libm("sin", (size.like(0.5) - size) * math.pi).to(x.element)
    sine = _from_libm("sin", staging.minimum(size, size.like(1.0) - size) * math.pi)
    return intrinsic("copysign", sine, where(size.equals(1.0), x.to(F64), angle)).to(x.element)


def _exponent(x: Value) -> Value:
    """As `frexp` gives it."""
    return where(x.differs(0.0) & (_absolute(x) < math.inf), _from_libm("ilogb", x, result=I32) + 1, 0)


def _in_classes(x: Value, classes: Value) -> Value:
    """LLVM's `is.fpclass`. Its bits are two kinds of NaN, and then each class of number from -inf to +inf."""
    size = _absolute(x)
    tiny = 2.0**-126 if x.element == F32 else 2.0**-1022
    rank = (size > 0.0).to(I32) + (size >= tiny).to(I32) + size.equals(math.inf).to(I32)
    bit = where(x.equals(x), where(_as_bits(x) < 0, rank.like(5) - rank, rank + 6), 1)
    return (classes >> bit).to(I1)


_LIBM = (
    "acos acosh asin asinh atan atan2 atanh cbrt cos cosh erf erfc exp exp10 expm1 fdim fmod hypot ldexp lgamma log "
    "log10 log1p log2 logb nextafter pow remainder sin sinh tan tanh tgamma"
)
_LLVM = "bitreverse bswap ceil copysign ctpop floor fma fshl fshr maximum minimum rint round sqrt trunc"
_LLVM_INTEGERS = "sadd.sat smax smin ssub.sat uadd.sat umax umin usub.sat"

#: By name. One that begins with `s` or `u` takes its integers as signed or unsigned.
FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name: functools.partial(_from_libm, name) for name in _LIBM.split()},
    **{name: functools.partial(intrinsic, name) for name in f"{_LLVM} {_LLVM_INTEGERS}".split()},
    **{name.rstrip("_"): getattr(operator, name) for name in ("add", "sub", "mul", "neg", "and_", "or_", "xor")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "invert")},
    "copy": lambda a: a,
    "select": where,
    "abs": _absolute,
    "eq": Value.equals,
    "ne": Value.differs,
    "ult": Value.below,
    "ugt": lambda a, b: b.below(a),
    "ule": lambda a, b: ~b.below(a),
    "uge": lambda a, b: ~a.below(b),
    "sdiv": _signed_quotient,
    "udiv": _unsigned_quotient,
    "srem": lambda a, b: a - _signed_quotient(a, b) * b,
    "urem": lambda a, b: a - _unsigned_quotient(a, b) * b,
    "sdiv_by_power": lambda a, power: where(a < 0, a + ((a.like(1) << power) - 1), a) >> power,
    "shl": lambda a, count: a << _shift_count(count, a),
    "sshr": lambda a, count: a >> _shift_count(count, a),
    "ushr": lambda a, count: a.unsigned_shift(_shift_count(count, a)),
    "ctlz": lambda a: intrinsic("ctlz", a, constant(I1, 0)),
    "cttz": lambda a: intrinsic("cttz", a, constant(I1, 0)),
    "rotate": lambda a, count: intrinsic("fshl", a, a, count),
    **{
        f"{sign}{name}": _twice_as_wide(combine, sign == "s")
        for sign in "su"
        for name, combine in (
            ("mul_hi", lambda a, b, bits: a * b >> bits),
            ("hadd", lambda a, b, bits: a + b >> 1),
            ("rhadd", lambda a, b, bits: a + b + 1 >> 1),
        )
    },
    # An address plus an index times a size, or times two to a power.
    "offset": lambda address, index, size: address + index.to(address.element, signed=True) * size,
    "offset_by_power": lambda address, index, power: address + (index.to(address.element, signed=True) << power),
    "divide": operator.truediv,
    "recip": lambda a: a.like(1.0) / a,
    "rsqrt": lambda a: (a.to(F64).like(1.0) / intrinsic("sqrt", a.to(F64))).to(a.element),
    "fmin": _smaller_float,
    "fmax": lambda a, b: -_smaller_float(-a, -b),
    "fclamp": lambda a, low, high: _smaller_float(-_smaller_float(-a, -low), high),
    "exp2": _power_of_two,
    "sinpi": lambda a: _sin_pi(a, 0),
    "cospi": lambda a: _sin_pi(a, 1),
    "pown": lambda a, n: _from_libm("pow", a.to(F64), n.to(F64, signed=True)).to(a.element),
    "ilogb": lambda a: where(a.equals(a), _from_libm("ilogb", a, result=I32), 2**31 - 1),
    "exponent": _exponent,
    "frexp": lambda a: _from_libm("ldexp", a, -_exponent(a)),
    "modf": lambda a: intrinsic("copysign", where(_absolute(a).equals(math.inf), 0.0, a - intrinsic("trunc", a)), a),
    "ordered": lambda a, b: a.equals(a) & b.equals(b),
    "is_nan": lambda a: ~a.equals(a),
    "is_inf": lambda a: _absolute(a).equals(math.inf),
    "is_finite": lambda a: _absolute(a) < math.inf,
    "sign_bit": lambda a: _as_bits(a) < 0,
    "is.fpclass": _in_classes,
    "to_tf32": lambda a: _without_low_bits(a, 13),
}


def lanewise(op: Operation, name: str, result: str, *kinds: str) -> None:
    values = [widened(register.read(kind), kind) for register, kind in zip(op.inputs, kinds, strict=True)]
    op.outputs[0].write(narrowed(FUNCTIONS[name](*values), result))


def _redirected(nearest: Value, is_larger: Value, is_smaller: Value, is_negative: Value, rounding: str) -> Value:
    """Step the nearest float to its neighbour, if its size has erred in the direction that the rounding forbids."""
    outwards = {"rtz": is_negative.like(0), "rtp": ~is_negative, "rtn": is_negative}[rounding]
    bits = _as_bits(nearest)
    return (bits + (outwards & is_smaller).to(bits.element) - (~outwards & is_larger).to(bits.element)).view(
        nearest.element
    )


def _to_float(value: Value, result: str, rounding: str) -> Value:
    """From a float32 or a float64."""
    is_narrow = result in ("f16", "bf16")
    if is_narrow and value.element == F64:
        value = _rounded_to_odd(value)
    nearest = narrowed(value, result) if is_narrow else value.to(element_of(result))
    if rounding == "rte":
        return nearest
    size, wanted = _absolute(widened(nearest, result).to(value.element)), _absolute(value)
    return _redirected(nearest, size > wanted, size < wanted, value < 0.0, rounding)


def _rounded_to_odd(value: Value) -> Value:
    """A float32 that rounds to any narrower type as the float64 would."""
    inwards = _to_float(value, "f32", "rtz")
    return (inwards.view(I32) | inwards.to(F64).differs(value).to(I32)).view(F32)


def _integer_to_float(value: Value, result: str, signed: bool, rounding: str) -> Value:
    if result in ("f16", "bf16"):
        return _to_float(value.to(F32 if bits_of(value.element) <= 16 else F64, signed=signed), result, rounding)
    nearest = value.to(element_of(result), signed=signed)
    if rounding == "rte":
        return nearest
    wanted = _absolute(value) if signed else value
    size = intrinsic("fptoui.sat", _absolute(nearest), result=value.type)
    is_larger = wanted.below(size) | (nearest >= 2.0 ** bits_of(value.element))
    return _redirected(nearest, is_larger, size.below(wanted), nearest < 0.0, rounding)


def _float_to_integer(value: Value, result: str, signed: bool, rounding: str) -> Value:
    """As on the GPU, a value outside the integer's range saturates, and a NaN gives 0."""
    whole = intrinsic({"rte": "rint", "rtz": "trunc", "rtp": "ceil", "rtn": "floor"}[rounding], value)
    return intrinsic("fptosi.sat" if signed else "fptoui.sat", whole, result=value.with_element(element_of(result)))


def convert(op: Operation, result: str, kind: str, signed: bool, rounding: str) -> None:
    """`rounding` is `rte`, `rtz`, `rtp` or `rtn`: to even, to zero, to positive or to negative."""
    value = widened(op.inputs[0].read(kind), kind)
    if result[0] == "i" and not value.is_float:
        converted = value.to(element_of(result), signed=signed)
    elif result[0] == "i":
        converted = _float_to_integer(value, result, signed, rounding)
    elif value.is_float:
        converted = _to_float(value, result, rounding)
    else:
        converted = _integer_to_float(value, result, signed, rounding)
    op.outputs[0].write(converted)


def pack(op: Operation, whole: str, part: str) -> None:
    """The first input goes into the lowest bits."""
    parts = (each.read(part).to(element_of(whole)) << at * int(part[1:]) for at, each in enumerate(op.inputs))
    op.outputs[0].write(functools.reduce(operator.or_, parts))


def unpack(op: Operation, part: str, whole: str, at: int) -> None:
    op.outputs[0].write((op.inputs[0].read(whole) >> at * int(part[1:])).to(element_of(part)))


OPERATIONS = (lanewise, convert, pack, unpack)
