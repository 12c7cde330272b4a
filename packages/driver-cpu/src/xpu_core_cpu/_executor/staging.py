"""Python that writes LLVM IR as it runs, in the way that a Triton kernel does.

Arithmetic on a `Value` adds an instruction to the function that is being built. `with when(...)` and `for ... in
count(...)` add a branch and a loop, and their bodies run once. Python's own `if` and `range` are decided while
building. Addresses and the fields of records are 64-bit integers. `jit` builds one function at a time.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
_FLOAT_BITS = {F16: 16, F32: 32, F64: 64}

_building: list[Any] = []


def builder() -> Any:
    return _building[-1]


@contextlib.contextmanager
def function(module: Any, name: str, parameters: int) -> Iterator[list[Value]]:
    """Build a function that takes and returns 64-bit integers."""
    made = ir.Function(module, ir.FunctionType(I64, [I64] * parameters), name)
    made.attributes.add("nounwind")
    variables, body = made.append_basic_block(), made.append_basic_block()
    ir.IRBuilder(variables).branch(body)
    _building.append(ir.IRBuilder(body))
    try:
        yield [Value(argument) for argument in made.args]
    finally:
        _building.pop()


def vector(element: Any, length: int) -> Any:
    return ir.VectorType(element, length)


def bits_of(kind: Any) -> int:
    if isinstance(kind, ir.VectorType):
        return int(kind.count) * bits_of(kind.element)
    return _FLOAT_BITS.get(kind) or int(kind.width)


def _arithmetic(for_integers: str, for_floats: str = "") -> Callable[[Value, Value | float], Value]:
    def method(self: Value, other: Value | float) -> Value:
        emit = getattr(builder(), for_floats if self.is_float else for_integers)
        return Value(emit(self.ir, self.like(other).ir))

    return method


def _comparison(symbol: str) -> Callable[[Value, Value | float], Value]:
    def method(self: Value, other: Value | float) -> Value:
        emit = builder().fcmp_ordered if self.is_float else builder().icmp_signed
        return Value(emit(symbol, self.ir, self.like(other).ir))

    return method


class Value:
    """A number or a vector of numbers. Operators take integers as signed. A comparison with a NaN is false."""

    def __init__(self, value: Any) -> None:
        self.ir, self.type = value, value.type
        self.length: int = getattr(self.type, "count", 0)
        self.element = self.type.element if self.length else self.type
        self.is_float = not isinstance(self.element, ir.IntType)

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __truediv__ = _arithmetic("sub", "fsub"), _arithmetic("", "fdiv")
    __floordiv__, __mod__ = _arithmetic("sdiv"), _arithmetic("srem")  # these round towards zero
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("ashr")
    unsigned_div, unsigned_rem, unsigned_shift = _arithmetic("udiv"), _arithmetic("urem"), _arithmetic("lshr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    equals, differs = _comparison("=="), _comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("A value is not known until the code runs. Use `when` or `where`")

    def __neg__(self) -> Value:
        return Value(builder().fneg(self.ir)) if self.is_float else self.like(0) - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __getitem__(self, index: Value | int) -> Value:
        return Value(builder().extract_element(self.ir, integer(index).ir))

    def below(self, other: Value | int) -> Value:
        """`<` for unsigned integers."""
        return Value(builder().icmp_unsigned("<", self.ir, self.like(other).ir))

    def like(self, other: Value | float) -> Value:
        """A Python number as a constant of this type, or a scalar in each element of this vector."""
        if not isinstance(other, Value):
            return constant(self.type, other)
        return other.repeated(self.length) if self.length and not other.length else other

    def repeated(self, length: int) -> Value:
        one = builder().insert_element(ir.Constant(vector(self.type, 1), None), self.ir, I32(0))
        return Value(one).shuffled([0] * length)

    def shuffled(self, indices: Sequence[int], following: Value | None = None) -> Value:
        """Indices past this vector's end choose from the one `following` it."""
        order = ir.Constant(vector(I32, len(indices)), list(indices))
        return Value(builder().shuffle_vector(self.ir, (self if following is None else following).ir, order))

    def to(self, element: Any, *, signed: bool = False) -> Value:
        """Convert each element. Integers are taken as unsigned, unless `signed`."""
        if element == self.element:
            return self
        to_float = not isinstance(element, ir.IntType)
        if self.is_float != to_float:
            name = ("sitofp" if signed else "uitofp") if to_float else ("fptosi" if signed else "fptoui")
        elif bits_of(element) < bits_of(self.element):
            name = "fptrunc" if to_float else "trunc"
        else:
            name = "fpext" if to_float else "sext" if signed else "zext"
        return Value(getattr(builder(), name)(self.ir, self.with_element(element)))

    def view(self, element: Any) -> Value:
        """The same bits as elements of another type, of the same size."""
        return self.reinterpreted(self.with_element(element))

    def reinterpreted(self, kind: Any) -> Value:
        return Value(builder().bitcast(self.ir, kind))

    def with_element(self, element: Any) -> Any:
        return vector(element, self.length) if self.length else element

    def as_mask(self) -> Value:
        """A vector of booleans as an integer with a bit for each."""
        return self.reinterpreted(ir.IntType(self.length)).to(I64)

    def as_booleans(self, length: int) -> Value:
        return self.to(ir.IntType(length)).reinterpreted(vector(I1, length))


def constant(kind: Any, number: float | Sequence[float]) -> Value:
    if isinstance(kind, ir.VectorType):
        return Value(ir.Constant(kind, list(number) if isinstance(number, Sequence) else [number] * kind.count))
    return Value(ir.Constant(kind, number))


def integer(number: Value | int) -> Value:
    return number.to(I64) if isinstance(number, Value) else constant(I64, int(number))


def where(condition: Value, chosen: Value | float, otherwise: Value | float) -> Value:
    typed = next((each for each in (chosen, otherwise) if isinstance(each, Value)), integer(0))
    return Value(builder().select(condition.ir, typed.like(chosen).ir, typed.like(otherwise).ir))


def minimum(a: Value, b: Value | float) -> Value:
    return where(a < b, a, b)


def maximum(a: Value, b: Value | float) -> Value:
    return where(a > b, a, b)


def load(address: Value, kind: Any = I64) -> Value:
    return Value(builder().load(pointer(address, kind), align=1))


def store(address: Value, value: Value) -> None:
    builder().store(value.ir, pointer(address, value.type), align=1)


def pointer(address: Value, kind: Any = I8) -> Any:
    return builder().inttoptr(address.ir, kind.as_pointer())


def _allocate(kind: Any) -> Any:
    at_entry = ir.IRBuilder()
    at_entry.position_at_start(builder().function.entry_basic_block)
    return at_entry.alloca(kind)


def stack_bytes(size: int) -> Value:
    """The address of memory that lasts until the function ends."""
    memory = _allocate(ir.ArrayType(I8, size))
    memory.align = 32
    return Value(builder().ptrtoint(memory, I64))


class Variable:
    """A value that a branch or a loop can change."""

    def __init__(self, first: Value | int) -> None:
        first = first if isinstance(first, Value) else integer(first)
        self._memory = _allocate(first.type)
        self.value = first

    @property
    def value(self) -> Value:
        return Value(builder().load(self._memory))

    @value.setter
    def value(self, new: Value) -> None:
        builder().store(new.ir, self._memory)


class Record:
    """A ctypes structure at an address. Reading and setting an attribute loads and stores that integer field."""

    address: Value
    _layout: Any

    def __init__(self, layout: type[ctypes.Structure], address: Value, index: Value | int = 0) -> None:
        vars(self).update(_layout=layout, address=address + index * ctypes.sizeof(layout))

    def address_of(self, name: str) -> Value:
        offset: int = getattr(self._layout, name).offset
        return self.address + offset

    def __getattr__(self, name: str) -> Value:
        return load(self.address_of(name), ir.IntType(8 * getattr(self._layout, name).size)).to(I64)

    def __setattr__(self, name: str, value: Value | int) -> None:
        store(self.address_of(name), integer(value).to(ir.IntType(8 * getattr(self._layout, name).size)))

    def set(self, **fields: Value | int) -> None:
        for name, value in fields.items():
            setattr(self, name, value)


def when(condition: Value) -> contextlib.AbstractContextManager[None]:
    """An integer is true if it is not zero."""
    return builder().if_then((condition if condition.type == I1 else condition.differs(0)).ir)  # type: ignore[no-any-return]


def either(condition: Value) -> contextlib.AbstractContextManager[tuple[Any, Any]]:
    """Gives two context managers: for the code that runs if it holds, and for the code that runs if not."""
    return builder().if_else(condition.ir)  # type: ignore[no-any-return]


@contextlib.contextmanager
def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    head = builder().append_basic_block()
    builder().branch(head)
    builder().position_at_end(head)
    with when(condition()):
        yield
        builder().branch(head)


def count(start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
    index = Variable(start)
    with repeat_while(lambda: index.value < stop):
        yield index.value
        index.value += step


def set_bits(mask: Value) -> Iterator[Value]:
    """A loop over the numbers of the bits that are set."""
    left = Variable(mask)
    with repeat_while(lambda: left.value):
        yield lowest_bit(left.value)
        left.value &= left.value - 1


def lowest_bit(mask: Value) -> Value:
    return intrinsic("cttz", mask, constant(I1, 1))


def give(result: Value | int) -> None:
    """Return from the function."""
    builder().ret(integer(result).ir)


def call(name: str, result: Any, *arguments: Value, variadic: bool = False) -> Value:
    """A function of the C library. A variadic one has a single fixed parameter."""
    module, kinds = builder().module, [argument.type for argument in arguments]
    signature = ir.FunctionType(result, kinds[:1] if variadic else kinds, var_arg=variadic)
    callee = module.globals.get(name) or ir.Function(module, signature, name)
    return Value(builder().call(callee, [argument.ir for argument in arguments]))


def call_at(address: Value, *arguments: Value | int, as_jump: bool = False) -> Value:
    """A function that takes and returns 64-bit integers. With `as_jump` it takes the place of the caller."""
    callee = pointer(address, ir.FunctionType(I64, [I64] * len(arguments)))
    return Value(builder().call(callee, [integer(each).ir for each in arguments], tail=as_jump and "musttail"))


def intrinsic(name: str, *arguments: Value, result: Any = None) -> Value:
    """One of LLVM's. The result has the type of the first argument, unless another is given."""
    overloads = [arguments[0].type] if result is None else [result, arguments[0].type]
    return call(".".join(["llvm", name, *map(mangled, overloads)]), overloads[0], *arguments)


def mangled(kind: Any) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{mangled(kind.element)}"
    return f"{'i' if isinstance(kind, ir.IntType) else 'f'}{bits_of(kind)}"


def copy_bytes(target: Value, source: Value, size: Value | int) -> None:
    operands = Value(pointer(target)), Value(pointer(source)), integer(size), constant(I1, 0)
    call("llvm.memcpy.p0.p0.i64", ir.VoidType(), *operands)


def clear_bytes(target: Value, size: Value | int) -> None:
    call("llvm.memset.p0.i64", ir.VoidType(), Value(pointer(target)), constant(I8, 0), integer(size), constant(I1, 0))
