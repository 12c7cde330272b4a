"""The order of a function's blocks: every branch leads down, apart from those that go back to the top of a loop."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from xpu_core_cpu._translator.module import unsupported


def lay_out(successors: Mapping[int, Sequence[int]]) -> list[tuple[int, tuple[int, ...]]]:
    """The blocks that the first one reaches, each with the headers of the loops around it, outermost first.

    The blocks of a loop stand together, so lanes that leave it wait until the others have left it too.
    """
    order = _reverse_postorder(successors)
    rank = {block: at for at, block in enumerate(order)}
    predecessors = defaultdict(list)
    for block in order:
        for successor in successors[block]:
            predecessors[successor].append(block)
    loops: dict[int, list[int]] = {block: [] for block in order}
    for header in order:
        pending = [block for block in predecessors[header] if rank[block] >= rank[header]]
        members = {header} if pending else set()
        while pending:
            if (block := pending.pop()) not in members:
                if rank[block] < rank[header]:
                    raise unsupported("a loop with two entries")
                members.add(block)
                pending += predecessors[block]
        for block in members:
            loops[block].append(header)
    order.sort(key=lambda block: [rank[each] for each in (*loops[block], block)])
    return [(block, tuple(loops[block])) for block in order]


def _reverse_postorder(successors: Mapping[int, Sequence[int]]) -> list[int]:
    entry = next(iter(successors))
    order, seen, path = [], {entry}, [(entry, reversed(successors[entry]))]
    while path:
        block, untried = path[-1]
        if (successor := next((each for each in untried if each not in seen), None)) is None:
            order.append(block)
            path.pop()
        else:
            seen.add(successor)
            path.append((successor, reversed(successors[successor])))
    return order[::-1]
