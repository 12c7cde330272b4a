"""Parses the output of Intel's disassembler: each instruction's kind and access width, and whether it is in a loop.

Intel's GPUs reach memory by sending *messages*. The disassembler describes each message in a comment.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from xpu_core import FormatError

Kind = Literal[
    "other",
    "spill",
    "fill",
    "load",
    "store",
    "atomic",
    "block_load",
    "block_store",
    "local_load",
    "local_store",
    "barrier",
    "dpas",
]

_LABEL = re.compile(r"L(\d+):")
_OPERATION = re.compile(r"(?:\((?P<predicate>[^)]*)\))? ?(?P<name>[a-z][\w.]*)(?: \((?P<lanes>\d{1,2})\|M\d+\))?")
#: The comment on a message, such as `load.ugm.d32x4.a64`: an action, a memory, bits, a count, and `t` if transposed.
_MESSAGE = re.compile(r"\b(load|store|atomic)(\w*)\.(ugm|slm)\w*\.d(\d{1,2})(?:u32h?)?(?:x(\d{1,2}))?(t?)")
#: An access to scratch space, where spills go. The three spellings: before Xe-HPC, from Xe-HPC, and from Xe3P.
_SCRATCH = re.compile(r"scratch|\.ss\[|t\.a32 surf\[")
_JUMPS = ("jmpi", "goto", "while", "if", "else", "break", "cont", "brc", "brd", "halt")


class Instruction(NamedTuple):
    #: Bytes from the start of the kernel.
    offset: int
    text: str
    kind: Kind
    #: Bytes per lane, for a message with one address per lane. Otherwise 0.
    lane_bytes: int
    in_loop: bool


def read_listing(listing: str) -> list[Instruction]:
    """Parse one kernel's listing. An unfamiliar layout raises `FormatError`, as the counts would be wrong."""
    texts: dict[int, str] = {}
    offset = 0
    for line in listing.splitlines():
        text = " ".join(line.split())
        if label := _LABEL.fullmatch(text):
            if label[1] != str(offset):  # labels are named by offset, which checks the sizes assumed below
                raise FormatError(f"the disassembler's label {text:.20} stands at offset {offset}")
        elif text and not text.startswith("//"):
            texts[offset] = text
            offset += 8 if "Compacted" in text else 16
    looping = _in_loops(texts)
    return [Instruction(at, text, *_classify(text), at in looping) for at, text in texts.items()]


def _operation(text: str) -> re.Match[str]:
    if not (found := _OPERATION.match(text)):
        raise FormatError(f"the disassembler wrote {text!r:.80}, which is no instruction")
    return found


def _classify(text: str) -> tuple[Kind, int]:
    """An instruction's kind, and its bytes per lane."""
    if "dpas" in text:
        return "dpas", 0
    if "sync.bar" in text:
        return "barrier", 0
    comment = text.partition("//")[2]
    if _SCRATCH.search(comment):
        return "spill" if "write" in comment or "store" in comment else "fill", 0
    if not (message := _MESSAGE.search(comment)):
        return "other", 0
    action, form, memory, bits, count, transposed = message.groups()
    is_load = action == "load"
    if is_load and re.search(r"\|M\d+\) null ", text):  # a load into the null register is a prefetch
        return "other", 0
    if "block2d" in form:
        return "block_load" if is_load else "block_store", 0
    lane_bytes = 0 if transposed or _operation(text)["lanes"] == "1" else int(bits) // 8 * int(count or 1)
    if memory == "slm":
        return "local_load" if is_load else "local_store", lane_bytes
    if action == "atomic":
        return "atomic", lane_bytes
    if transposed and (".bti[255]" in comment or ".ovf" in comment):  # loads the kernel's arguments
        return "other", 0
    return "load" if is_load else "store", lane_bytes


def _in_loops(texts: Mapping[int, str]) -> set[int]:
    """The offsets on a cycle of the control-flow graph. A backward jump alone proves none, as blocks get reordered."""
    offsets = list(texts)
    successors: dict[int, list[int]] = {}
    for at, following in zip(offsets, [*offsets[1:], None], strict=False):
        text = texts[at]
        operation = _operation(text)
        name = operation["name"].partition(".")[0]
        successors[at] = [int(label) for label in re.findall(r" L(\d{1,10})\b", text)] if name in _JUMPS else []
        always_jumps = name in ("jmpi", "goto", "ret") and "f" not in (operation["predicate"] or "")
        if following is not None and not always_jumps and "EOT" not in text:
            successors[at].append(following)
    back_edges = [(at, target) for at, targets in successors.items() for target in targets if target <= at]
    predecessors = defaultdict(list)
    for at, targets in successors.items() if back_edges else ():
        for target in targets:
            predecessors[target].append(at)
    looping: set[int] = set()
    for source, target in back_edges:
        if source not in looping and source in (ahead := _reached([target], successors)):
            looping |= ahead & _reached([source], predecessors)
    return looping


def _reached(starts: Iterable[int], edges: Mapping[int, Sequence[int]]) -> set[int]:
    seen, waiting = set(starts), list(starts)
    while waiting:
        for other in edges.get(waiting.pop(), ()):
            if other not in seen:
                seen.add(other)
                waiting.append(other)
    return seen
