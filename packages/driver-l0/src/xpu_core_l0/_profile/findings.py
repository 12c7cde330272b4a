"""The rules that turn a kernel's instructions into findings."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from xpu_core import Finding
from xpu_core_l0._profile.attribution import Place, Placed
from xpu_core_l0._profile.debug_lines import Frames
from xpu_core_l0._profile.outline import TensorOp

#: Weights for ranking: a loop's iterations, and a memory access's cost in instructions.
_ASSUMED_ITERATIONS, _MESSAGE_COST = 16, 8
#: Bytes per lane: at most this is narrow, this is the widest, and a 2D block access is assumed to move this.
_NARROW, _WIDE, _BLOCK = 4, 16, 64
#: Narrow accesses are reported if they move this share of the kernel's bytes, at each line with this share of those.
_MIN_NARROW_SHARE, _MIN_LINE_SHARE = 0.2, 0.1
#: A narrow load that serves this many of a lane's elements costs no more than a wide one would.
_SHARERS = 4
#: Every reduction passes partial results through local memory, so it is reported only from this many bytes per lane.
_REDUCTION_BYTES = 32


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What the rules may look at."""

    placed: Sequence[Placed]
    #: Empty if there is no IR, as for a zebin file.
    operations: Sequence[TensorOp]
    place_of: Callable[[Frames], Place]
    features: frozenset[str]
    #: The lanes of one program.
    lanes: int


def find(evidence: Evidence) -> tuple[Finding, ...]:
    rules = (_spill, _narrow_access, _no_dpas, _no_block_io, _layout_conversion)
    findings = sorted((finding for rule in rules for finding in rule(evidence)), key=lambda finding: finding.rank)
    first: dict[tuple[str, str], Finding] = {}
    for finding in findings:
        first.setdefault((finding.kind, finding.location), finding)
    return tuple(first.values())


def turns(item: Placed) -> int:
    """How many times the instruction is assumed to run."""
    return _ASSUMED_ITERATIONS if item.instruction.in_loop else 1


def _of_kind(evidence: Evidence, *kinds: str) -> list[Placed]:
    return [item for item in evidence.placed if item.instruction.kind in kinds]


def _by_place(items: Iterable[Placed]) -> dict[Place, list[Placed]]:
    groups = defaultdict(list)
    for item in items:
        groups[item.place].append(item)
    return groups


def _bytes(items: Iterable[Placed]) -> int:
    return sum(
        turns(item) * (_BLOCK if "block" in item.instruction.kind else item.instruction.lane_bytes) for item in items
    )


def _finding(kind: str, place: Place, items: Sequence[Placed], message: str, advice: str) -> Finding:
    return Finding(
        kind=kind,
        location=place.location,
        caller=place.caller,
        message=message,
        advice=advice,
        in_loop=any(item.instruction.in_loop for item in items),
        score=sum(turns(item) * (1 if item.instruction.kind == "other" else _MESSAGE_COST) for item in items),
    )


def _spill(evidence: Evidence) -> Iterator[Finding]:
    """One finding per kernel, at its worst line. The cause is everything that is live there, not that line alone."""
    traffic = _of_kind(evidence, "spill", "fill")
    looping = [item for item in traffic if item.instruction.in_loop]
    if traffic:
        place, here = max(_by_place(looping or traffic).items(), key=lambda group: len(group[1]))
        where = f"{len(looping)} of them in a loop" if looping else "none in a loop"
        yield _finding(
            "spill",
            place,
            traffic,
            f"{len(traffic)} spill stores and fills, {where}, and {len(here)} at this line",
            "Hold less in each warp here: make the blocks smaller and loop over them, or add warps",
        )


def _narrow_access(evidence: Evidence) -> Iterator[Finding]:
    traffic = _of_kind(evidence, "load", "store", "block_load", "block_store")
    narrow = [item for item in traffic if 0 < item.instruction.lane_bytes <= _NARROW and _could_widen(item, evidence)]
    messages = Counter(item.operation for item in narrow)
    narrow = [item for item in narrow if not _is_broadcast(item.operation, messages[item.operation], evidence)]
    if not narrow or _bytes(narrow) < _MIN_NARROW_SHARE * _bytes(traffic):
        return
    for place, items in _by_place(narrow).items():
        first = items[0]
        if _bytes(items) >= _MIN_LINE_SHARE * _bytes(narrow) and (first.operation or len(items) > 1):
            kinds = " and ".join(sorted({f"{item.instruction.kind}s" for item in items}))
            width = first.instruction.lane_bytes
            cause, advice = _why_narrow(first.operation, evidence)
            message = f"{kinds} move {width} byte{'s' * (width > 1)} a lane, where {_WIDE} are possible{cause}"
            yield _finding("narrow_access", place, items, message, advice)


def _lane_bytes(operation: TensorOp, evidence: Evidence) -> int:
    """The bytes of the operation's tensor that one lane holds."""
    return operation.size // evidence.lanes * max(operation.element_bytes, 1)


def _could_widen(item: Placed, evidence: Evidence) -> bool:
    """False for scalars, for tensors with fewer elements than lanes, and for blocks with exactly one word per lane."""
    if not item.operation:
        return not evidence.operations
    return _lane_bytes(item.operation, evidence) not in (0, _NARROW)


def _is_broadcast(operation: TensorOp | None, messages: int, evidence: Evidence) -> bool:
    """Whether one message already serves several elements that share an address, as in `scales[i // 32]`."""
    if not operation or not operation.obstacle or operation.obstacle.kind != "shared":
        return False
    return messages * _SHARERS <= max(operation.size // evidence.lanes, _SHARERS)


def _why_narrow(operation: TensorOp | None, evidence: Evidence) -> tuple[str, str]:
    if operation and _lane_bytes(operation, evidence) < _NARROW:
        return ": the block has no more for each lane", "Make the block larger, or use fewer warps"
    if not operation or not operation.obstacle:
        return "", "Read adjacent elements, from addresses and with mask bounds that are multiples of 16"
    kind, culprits = operation.obstacle
    culprit = " or ".join(culprits)
    if kind == "gather":
        return ": the addresses come from memory", "Load one index for each row, and read the row's elements in order"
    if kind == "stride":
        return (
            ": neighbouring elements lie a stride apart",
            "Make the tensor contiguous along the block, or take a 2D block that has the contiguous axis too",
        )
    if kind == "shared":
        return (
            ": neighbouring elements share an address, as in x[i // n]",
            "Make n a multiple of 16 or a constant power of two, so that neighbours share one load. If it cannot be, "
            "take a 2D block with a row for each value of x, and load x once for each row",
        )
    if kind == "irregular":
        return (
            ": neighbouring elements are not in order in memory",
            "Access the block in order, with a mask in place of any clamp, and permute its values with tl.flip, "
            "tl.split or tl.reshape",
        )
    if kind == "mask":
        return (
            f": the mask's bound{f', {culprit},' * bool(culprit)} is not a known multiple of 16",
            "Pad the size to a multiple of 16, or give whole blocks a branch with no mask",
        )
    return (
        f": the address is unaligned, as {culprit or 'its offset'} is not a known multiple of 16",
        "Pad rows to a multiple of 16 elements and pass aligned tensors, or tell what you know with tl.multiple_of",
    )


def _no_dpas(evidence: Evidence) -> Iterator[Finding]:
    has_any = bool(_of_kind(evidence, "dpas"))
    for dot in evidence.operations if "dpas" in evidence.features else ():
        if dot.kind != "dot" or (dot.uses_dpas and has_any):
            continue
        advice = "Cast both operands to bfloat16 or float16"
        if dot.dtype == "f32" and "dpas_tf32" in evidence.features:
            advice += ', or pass input_precision="tf32"'
        elif dot.dtype in ("bf16", "f16", "i8"):
            advice = (
                "Give each side of the tiles 16 elements or more. If they have, this Triton lacks this GPU's engine"
            )
        place = evidence.place_of(dot.frames)
        items = [item for item in evidence.placed if item.place == place]
        yield _finding("no_dpas", place, items, f"this dot of {dot.dtype} does not use the matrix engine", advice)


def _no_block_io(evidence: Evidence) -> Iterator[Finding]:
    if "block_io" not in evidence.features or not _of_kind(evidence, "dpas"):
        return
    loads = [item for item in _of_kind(evidence, "load") if item.instruction.lane_bytes]
    if evidence.operations:
        tiles = [tile for dot in evidence.operations if dot.uses_dpas for tile in dot.tiles]
        loads = [item for item in loads if item.operation in tiles]
    elif _of_kind(evidence, "block_load"):
        return
    for place, items in _by_place(loads).items():
        tile = items[0].operation
        # Triton 3.7.2 turns block pointers into plain ones, and proves nothing about a loop's counter.
        advice = "Load the tile through tl.make_tensor_descriptor, or tl.make_block_ptr on a Triton that lacks it"
        if tile and tile.is_block:
            advice = (
                "Give the matrix one stride of 1, another that is a multiple of 16, and an aligned start. "
                "Write the column as a product, such as turn * BLOCK"
            )
        detours = [item for item in _of_kind(evidence, "local_load", "local_store") if item.place == place]
        message = f"a dot's tile is gathered in {len(items)} messages, where 2D block loads could serve"
        yield _finding("no_block_io", place, [*items, *detours], message, advice)


def _layout_conversion(evidence: Evidence) -> Iterator[Finding]:
    trips = [item for item in _of_kind(evidence, "local_load", "local_store") if item.instruction.in_loop]
    tiles = {evidence.place_of(tile.frames) for dot in evidence.operations for tile in dot.tiles}
    for place, items in _by_place(trips).items():
        stores = [item for item in items if item.instruction.kind == "local_store"]
        is_reduction = all(item.operation and item.operation.kind == "reduction" for item in stores)
        stored = sum(item.instruction.lane_bytes for item in stores)
        if stored < (_REDUCTION_BYTES if is_reduction else _WIDE):
            continue
        if is_reduction:
            advice = "Accumulate element by element in the loop, and reduce once after it"
        elif place in tiles and "block_io" in evidence.features:
            advice = "Load the tile in 2D blocks, and in a type that the matrix engine takes"
        else:
            advice = "Keep one layout in the loop: transpose or reshape after it, or store the operands in one order"
        message = f"{stored} bytes a lane go through local memory in each turn of a loop, in {len(items)} messages"
        yield _finding("layout_conversion", place, items, message, advice)
