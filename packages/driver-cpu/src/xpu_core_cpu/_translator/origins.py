"""Which argument each access's pointer was derived from, so that a check can hold the access against that tensor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from xpu_core_cpu._executor.binary import Site
from xpu_core_cpu._executor.state import Access
from xpu_core_cpu._translator.code import Code, Operation, Registers
from xpu_core_cpu._translator.codes import StorageClass
from xpu_core_cpu._translator.memory import Use

#: The origin of an address in a private or constant variable, which no check looks at.
_VARIABLE = -1
#: The inputs through which an address passes into the result.
_CARRIERS = {
    **dict.fromkeys(("offset", "offset_by_power", "sub", "copy", "move", "shuffle", "shuffle_xor"), slice(1)),
    **dict.fromkeys(("add", "and", "or"), slice(2)),
    "select": slice(1, 3),
}


def _carried(operation: Operation) -> Registers:
    what = operation.what[1:] if operation.what[0] == "lanewise" else operation.what
    return operation.inputs[_CARRIERS[what[0]]] if what[0] in _CARRIERS and what[1] == "i64" else ()


def _trace(code: Code, pointers: Sequence[int]) -> dict[int, set[int]]:
    """The origins that each register may have."""
    derived: dict[int, list[int]] = defaultdict(list)
    for operation in code.operations:
        for source in _carried(operation):
            derived[source] += operation.outputs
    origins: dict[int, set[int]] = defaultdict(set)

    def spread(origin: int, registers: Iterable[int]) -> None:
        pending = list(registers)
        while pending:
            if origin not in origins[register := pending.pop()]:
                origins[register].add(origin)
                pending += derived.get(register, ())

    for argument in pointers:
        spread(argument, [argument])
    spread(_VARIABLE, code.variables)
    made = [register for register in code.made_pointers if register not in origins and register not in code.known]
    spread(code.arguments, [*code.loaded_pointers, *made])
    return dict(origins)


def assign_sites(code: Code, pointers: Sequence[int]) -> list[Site]:
    """Give each access the number of its site, and a register with the number of its region."""
    unknown, local = code.arguments, code.arguments + 1
    origins, operations = _trace(code, pointers), code.operations
    read = {register for operation in operations for register in operation.inputs}
    # Where a pointer is one of several, another register follows it and says which.
    followers: dict[int, int] = {}
    sites: dict[tuple[object, ...], tuple[int, Site]] = {}

    def region_of(register: int) -> int:
        if register in followers:
            return followers[register]
        found = origins.get(register, set())
        return code.constant(min(found) if len(found) == 1 and _VARIABLE not in found else unknown)

    def follow(operation: Operation) -> None:
        (output,), sources = operation.outputs, [each for each in _carried(operation) if each in origins]
        if operation.what[0] == "move":
            if output not in followers:
                followers[output] = code.register("i32")
            code.move(followers[output], region_of(operation.inputs[0]), "i32")
        elif operation.what[1] == "select":
            followers[output] = code.select("i32", operation.inputs[0], *map(region_of, operation.inputs[1:]))
        elif len(sources) == 1 and operation.what[0] == "lanewise":
            # A copy, since the follower of a phi changes when the phi does.
            followers[output] = code.compute("copy", "i32", region_of(sources[0]))

    def with_site(operation: Operation, use: Use) -> Operation:
        address, access = operation.inputs[0], use.access
        if access == Access.ATOMIC and operation.outputs[0] in read and operation.inputs[1] == address:
            access = Access.ACQUIRE
        region, reached = region_of(address), origins.get(address, {unknown}) - {_VARIABLE}
        if use.storage == StorageClass.WORKGROUP:
            region, reached = code.constant(local), {local}
        elif use.storage in (StorageClass.FUNCTION, StorageClass.UNIFORM_CONSTANT):
            region, reached = code.constant(unknown), set()
        elif reached and region in code.known:
            reached = {code.known[region]}
        key = use.place, access, use.block, reached == {local}
        number, site = sites.get(key, (len(sites), Site(*use.place, access, (), use.size_bytes, use.block)))
        regions, smallest = tuple(sorted(reached.union(site.regions))), min(site.smallest_bytes, use.size_bytes)
        sites[key] = number, site._replace(regions=regions, smallest_bytes=smallest)
        immediates = (number, int(access)) if operation.what[0] == "atomic" else (number,)
        return operation._replace(immediates=immediates, inputs=(region, *operation.inputs[1:]))

    code.operations = []
    for operation in operations:
        if operation.immediates and isinstance(operation.immediates[0], Use):
            operation = with_site(operation, operation.immediates[0])
        elif operation.outputs and len(origins.get(operation.outputs[0], ())) > 1:
            follow(operation)
        code.operations.append(operation)
    return [site for _, site in sites.values()]
