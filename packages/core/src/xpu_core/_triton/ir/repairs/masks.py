"""Whether Triton's passes that drop masks and fold comparisons are right for a kernel, which has been inlined.

They are right only for the simple loops that they were written for: intel-xpu-backend-for-triton#7791 and #7163.
"""

from __future__ import annotations

import re

from xpu_core._triton.ir.parser import Operation, functions_of

_INTEGER_TYPE = re.compile(r"(?:^|, )(?:tensor<(?:\d+x)+)?i\d+")
_SAME_VALUE = re.compile(r"tt\.(expand_dims|broadcast|splat)|arith\.(ext[su]i|index_cast)")
_MASK_OPERAND = {"tt.load": 1, "tt.store": 2, "arith.select": 0}
_ARGUMENT, _COUNTER, _CARRIED = "argument", "counter", "carried"


def has_sound_ranges(module: Operation) -> bool:
    """Triton works out the range of an integer that a loop carries from too few turns.

    It also takes a `tl.assume` under a branch to hold wherever the same comparison is made.
    """
    for function in functions_of(module):
        for operation in function.walk():
            if operation.name == "llvm.intr.assume" and operation not in function.regions[0][0].operations:
                return False
            carried = operation.text.partition(" -> ")[2].removeprefix("(")
            if operation.name in ("scf.for", "scf.while") and _INTEGER_TYPE.search(carried):
                return False
    return True


def has_plain_masks(module: Operation) -> bool:
    """Whether each mask in an outermost loop is one that Triton either leaves, or drops only where it holds."""
    masks = _Masks(has_sound_ranges(module))
    return all(masks.are_plain(function) for function in functions_of(module))


class _Masks:
    """Visits operations in order, since sibling regions reuse names."""

    def __init__(self, has_sound_ranges: bool) -> None:
        self._has_sound_ranges = has_sound_ranges
        self._makers: dict[str, Operation] = {}

    def are_plain(self, owner: Operation) -> bool:
        is_loop = owner.name == "scf.for"
        for block in (block for region in owner.regions for block in region):
            kind = _CARRIED if is_loop else _ARGUMENT
            self._makers |= {name: Operation(kind, [name], [], "") for name in block.arguments}
            if is_loop:
                self._makers[next(iter(block.arguments))] = Operation(_COUNTER, [], [], "")
            for operation in block.operations:
                self._makers |= dict.fromkeys(operation.results, operation)
                if not (self._has_plain_mask(operation, owner) if is_loop else self.are_plain(operation)):
                    return False
        return True

    def _has_plain_mask(self, operation: Operation, loop: Operation) -> bool:
        at = _MASK_OPERAND.get(operation.name, len(operation.operands))
        return all(self._is_plain(mask, operation, loop) for mask in self._makers_of(operation)[at : at + 1])

    def _is_plain(self, mask: Operation, user: Operation, loop: Operation) -> bool:
        if mask.name == "arith.andi":
            return all(self._is_plain(each, user, loop) for each in self._makers_of(mask))
        if mask.name != "arith.cmpi":
            return mask.name != _CARRIED  # Triton takes such a value for its first
        left, right = self._makers_of(mask)
        terms = [term.name for side in (left, right) for term in (side, *self._makers_of(side))]
        if _CARRIED in terms:
            return False
        if left.name == right.name == _ARGUMENT:  # it compares them again, without their casts
            return mask.operands == left.results + right.results
        if (left.name, right.name) == ("tt.make_range", "arith.subi"):
            return user.name == "tt.load" and bool(loop.results) and self._counts_down(left, right, loop)
        if _COUNTER in terms and left.name == "arith.addi" and (limit := _constant(right)) is not None:
            # It fails on a mask that is never true, and confuses a choice between masks with its condition.
            is_ever_true = _constant(self._maker(loop.operands[0])) == 0 < limit
            return self._has_sound_ranges and is_ever_true and _ARGUMENT not in terms and not _chooses_masks(user)
        return True

    def _counts_down(self, columns: Operation, rest: Operation, loop: Operation) -> bool:
        """Whether the mask is `arange(block) < length - counter * block`, in a loop to `cdiv(length, block)`."""
        block, turns = int(re.findall(r"end = (\d+)", columns.text)[0]), self._maker(loop.operands[1])
        length = self._makers_of(rest)[0]
        if (count := _constant(turns)) is not None:
            return count * block <= (_constant(length) or 0)
        if turns.name != "arith.divsi":
            return False
        rounded, divisor = self._makers_of(turns)
        return _constant(divisor) == block and self._makers_of(rounded)[:1] == [length]

    def _makers_of(self, operation: Operation) -> list[Operation]:
        return [self._maker(name) for name in operation.operands if name in self._makers]

    def _maker(self, name: str) -> Operation:
        maker = self._makers[name]
        return self._maker(maker.operands[0]) if _SAME_VALUE.fullmatch(maker.name) else maker


def _constant(maker: Operation) -> int | None:
    found = re.match(r" (?:dense<)?(-?\d+)>? :", maker.text) if maker.name == "arith.constant" else None
    return int(found[1]) if found else None


def _chooses_masks(operation: Operation) -> bool:
    return operation.name == "arith.select" and bool(re.search(r"[x ]i1>?$", operation.text))
