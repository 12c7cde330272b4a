"""Rules for variables, addresses, loads, stores and atomics."""

from __future__ import annotations

import functools
from typing import NamedTuple

from xpu_core_cpu._executor.binary import Block, bytes_of
from xpu_core_cpu._executor.state import Access
from xpu_core_cpu._translator.code import Registers, as_bits
from xpu_core_cpu._translator.codes import BuiltIn, Decoration, Op
from xpu_core_cpu._translator.functions import Function, Rule, with_result
from xpu_core_cpu._translator.module import Type, unsupported

_ATOMICS = {
    Op.ATOMIC_EXCHANGE: "exchange",
    Op.ATOMIC_I_ADD: "add",
    Op.ATOMIC_I_SUB: "sub",
    Op.ATOMIC_S_MIN: "smin",
    Op.ATOMIC_U_MIN: "umin",
    Op.ATOMIC_S_MAX: "smax",
    Op.ATOMIC_U_MAX: "umax",
    Op.ATOMIC_AND: "and",
    Op.ATOMIC_OR: "or",
    Op.ATOMIC_XOR: "xor",
    Op.ATOMIC_F_ADD_EXT: "add",
    Op.ATOMIC_F_MIN_EXT: "fmin",
    Op.ATOMIC_F_MAX_EXT: "fmax",
}


class Use(NamedTuple):
    """An access's first immediate, until `origins` gives it a site. Its first input is its address until then."""

    place: tuple[str, int, int]
    access: Access
    size_bytes: int
    storage: int
    block: Block | None = None


def load(
    function: Function, address: int, storage: int, kind: str, count: int, predicate: int | None = None
) -> Registers:
    code, size = function.code, count * bytes_of(kind)
    if kind == "i1":  # a boolean takes a byte
        return tuple(
            code.convert(each, kind, "i8") for each in load(function, address, storage, "i8", count, predicate)
        )
    if address in function.stored:  # 2D block loads and stores pass their data through a private variable
        values, stored_kind = function.stored[address]
        if len(values) * bytes_of(stored_kind) == size:
            _place_block_load(function, values)
            return code.repack(values, stored_kind, kind)
    outputs, use = code.registers(kind, count), Use(function.place, Access.LOAD, size, storage)
    inputs = address, address, code.constant(-1) if predicate is None else predicate
    code.emit(("load", f"i{8 * bytes_of(kind)}"), (use,), outputs, inputs)
    return outputs


def _place_block_load(function: Function, values: Registers) -> None:
    """Triton gives a 2D block instruction no debug line. The load of its result has the right one."""
    operations = function.code.operations
    for at in range(len(operations) - 1, max(len(operations) - 8, 0), -1):
        if operations[at].outputs == values and operations[at].what[0] == "block_load":
            use = operations[at].immediates[0]._replace(place=function.place)
            operations[at] = operations[at]._replace(immediates=(use,))


def store(
    function: Function, address: int, storage: int, kind: str, values: Registers, predicate: int | None = None
) -> None:
    code, use = function.code, Use(function.place, Access.STORE, len(values) * bytes_of(kind), storage)
    if kind == "i1":
        kind, values = "i8", tuple(code.convert(each, "i8", kind) for each in values)
    function.stored.clear()
    if address in code.variables and predicate is None:
        function.stored[address] = values, kind
    inputs = address, address, code.constant(-1) if predicate is None else predicate
    values = code.varying(values, kind) if len(values) > 1 else values
    code.emit(("store", f"i{8 * bytes_of(kind)}"), (use,), (), inputs + values)


def _runs(function: Function, pointer: int, kind: Type) -> list[tuple[int, str, int]]:
    """A value in memory as runs of one type, each with its address and its length."""
    address, code = function.one(pointer), function.code
    if kind.scalar or (kind.members[0].scalar and kind.length):
        return [(address, kind.element, kind.length or 1)]
    return [(code.offset(address, code.constant(start), "i64", 1), name, 1) for start, name in kind.leaves]


def _load(function: Function, result: Type, pointer: int, *hints: int, predicate: int | None = None) -> Registers:
    if built_in := function.module.decorations.get((pointer, Decoration.BUILT_IN)):
        ids = _built_in(function, built_in[0])
        return tuple(function.code.convert(each, result.element, "i64") for each in ids)
    storage, runs = function.types[pointer].storage, _runs(function, pointer, result)
    values = sum((load(function, address, storage, kind, count, predicate) for address, kind, count in runs), ())
    if result.pointee or (result.length and result.members[0].pointee):
        function.code.loaded_pointers.update(values)
    return values


def _store(function: Function, pointer: int, value: int, *hints: int, predicate: int | None = None) -> None:
    values = function.values[value]
    for address, kind, count in _runs(function, pointer, function.types[value]):
        store(function, address, function.types[pointer].storage, kind, values[:count], predicate)
        values = values[count:]


def _predicated_load(
    function: Function, result: Type, pointer: int, predicate: int, default: int, *_: int
) -> Registers:
    holds = function.one(predicate)
    pairs = zip(_load(function, result, pointer, predicate=holds), function.values[default], strict=True)
    return tuple(function.code.select(result.element, holds, *pair) for pair in pairs)


def _predicated_store(function: Function, pointer: int, value: int, predicate: int, *hints: int) -> None:
    _store(function, pointer, value, predicate=function.one(predicate))


def _built_in(function: Function, number: int) -> Registers:
    """A program's threads lie along x."""
    code = function.code
    zero, one, threads = code.constant(0), code.constant(1), code.constant(code.warps * code.lanes)
    warp, lane = code.field("warp", "index"), code.lane_id()
    thread = code.compute("add", "i64", code.compute("mul", "i64", warp, code.constant(code.lanes)), lane)
    x, y, z = (code.field("machine", f"id_{axis}") for axis in "xyz")
    known: dict[int, Registers] = {
        BuiltIn.NUM_WORKGROUPS: tuple(code.field("launch", f"grid_{axis}") for axis in "xyz"),
        BuiltIn.WORKGROUP_SIZE: (threads, one, one),
        BuiltIn.WORKGROUP_ID: (x, y, z),
        BuiltIn.LOCAL_INVOCATION_ID: (thread, zero, zero),
        BuiltIn.GLOBAL_INVOCATION_ID: (
            code.compute("add", "i64", code.compute("mul", "i64", x, threads), thread),
            y,
            z,
        ),
        BuiltIn.SUBGROUP_SIZE: (code.constant(code.lanes),),
        BuiltIn.SUBGROUP_MAX_SIZE: (code.constant(code.lanes),),
        BuiltIn.NUM_SUBGROUPS: (code.constant(code.warps),),
        BuiltIn.SUBGROUP_ID: (warp,),
        BuiltIn.SUBGROUP_LOCAL_INVOCATION_ID: (lane,),
    }
    if number not in known:
        raise unsupported(f"SPIR-V's built-in variable {number}")
    return known[number]


def _variable(function: Function, result: Type, storage: int, initializer: int | None = None) -> Registers:
    code, size = function.code, result.pointee.size_bytes if result.pointee else 0
    address = code.register("i64")
    code.emit(("private_address",), (code.private_bytes, size), (address,))
    code.private_bytes += size * code.lanes
    code.variables.add(address)
    if initializer is not None:
        variable = function.result
        function.values[variable] = (address,)
        _store(function, variable, initializer)
    return (address,)


def _access_chain(function: Function, result: Type, base: int, *indices: int, steps_over_pointee: bool) -> Registers:
    code, address, kind = function.code, function.one(base), function.types[base].pointee
    assert kind is not None
    if steps_over_pointee:
        kind = Type(members=(kind,), length=1)
    for index in indices:
        if kind.length:
            kind = kind.members[0]
            address = code.offset(address, function.one(index), function.types[index].scalar, kind.size_bytes)
        else:
            start, kind = kind.member(function.module.integer(index))
            address = code.offset(address, code.constant(start), "i64", 1)
    return (address,)


def _copy_memory(function: Function, target: int, source: int, size: int, *hints: int) -> None:
    code = function.code
    if (size_bytes := code.known.get(function.one(size))) is None:
        raise unsupported("a copy whose size is not constant")
    unit = 4 if size_bytes % 4 == 0 else 1
    for start in range(0, size_bytes, 4 * unit):
        into, out_of = (code.offset(function.one(each), code.constant(start), "i64", 1) for each in (target, source))
        kind, count = f"i{8 * unit}", min((size_bytes - start) // unit, 4)
        values = load(function, out_of, function.types[source].storage, kind, count)
        store(function, into, function.types[target].storage, kind, values)


def _block_addresses(function: Function, pointer: int, kind: Type) -> list[int]:
    """A sub-group block holds the first element of every lane, then the second of every lane, and so on."""
    code, size = function.code, bytes_of(kind.element)
    first = code.offset(function.one(pointer), code.lane_id(), "i64", size)
    return [code.offset(first, code.constant(at * code.lanes), "i64", size) for at in range(len(kind.leaves))]


def _block_read(function: Function, result: Type, pointer: int, *hints: int) -> Registers:
    addresses, storage = _block_addresses(function, pointer, result), function.types[pointer].storage
    return tuple(load(function, address, storage, result.element, 1)[0] for address in addresses)


def _block_write(function: Function, pointer: int, data: int, *hints: int) -> None:
    kind = function.types[data]
    for address, value in zip(_block_addresses(function, pointer, kind), function.values[data], strict=True):
        store(function, address, function.types[pointer].storage, kind.element, (value,))


def _atomic(function: Function, name: str, kind: str, pointer: int, value: int, expected: int) -> Registers:
    """Every atomic is sequentially consistent, whatever its scope and its semantics."""
    code, address = function.code, function.one(pointer)
    watched = code.unrounded.get(address, address)
    size, old = bytes_of(kind) if watched == address else 2, code.register(kind)
    use = Use(function.place, Access.ATOMIC, size, function.types[pointer].storage)
    kind = kind if name in ("add", "fmin", "fmax") else as_bits(kind)
    function.stored.clear()
    code.emit(("atomic", name, kind, size), (use,), (old,), (address, watched, address, value, expected))
    return (old,)


def _update(name: str, function: Function, result: Type, pointer: int, scope: int, order: int, value: int) -> Registers:
    return _atomic(function, name, result.scalar, pointer, function.one(value), function.code.constant(0))


def _atomic_load(function: Function, result: Type, pointer: int, *ordering: int) -> Registers:
    return _atomic(function, "load", result.scalar, pointer, function.code.constant(0), function.code.constant(0))


def _atomic_store(function: Function, pointer: int, scope: int, order: int, value: int) -> None:
    _update("exchange", function, function.types[value], pointer, scope, order, value)


def _compare_exchange(function: Function, result: Type, pointer: int, *operands: int) -> Registers:
    return _atomic(function, "compare_exchange", result.scalar, pointer, *map(function.one, operands[3:]))


_chain = with_result(functools.partial(_access_chain, steps_over_pointee=False))
_pointer_chain = with_result(functools.partial(_access_chain, steps_over_pointee=True))
RULES: dict[int, Rule] = {
    Op.ACCESS_CHAIN: _chain,
    Op.IN_BOUNDS_ACCESS_CHAIN: _chain,
    Op.PTR_ACCESS_CHAIN: _pointer_chain,
    Op.IN_BOUNDS_PTR_ACCESS_CHAIN: _pointer_chain,
    Op.VARIABLE: with_result(_variable),
    Op.LOAD: with_result(_load),
    Op.PREDICATED_LOAD_INTEL: with_result(_predicated_load),
    Op.SUBGROUP_BLOCK_READ_INTEL: with_result(_block_read),
    Op.ATOMIC_LOAD: with_result(_atomic_load),
    Op.ATOMIC_COMPARE_EXCHANGE: with_result(_compare_exchange),
}
RULES |= {opcode: with_result(functools.partial(_update, name)) for opcode, name in _ATOMICS.items()}
RULES[Op.STORE] = _store
RULES[Op.PREDICATED_STORE_INTEL] = _predicated_store
RULES[Op.COPY_MEMORY_SIZED] = _copy_memory
RULES[Op.SUBGROUP_BLOCK_WRITE_INTEL] = _block_write
RULES[Op.ATOMIC_STORE] = _atomic_store
