"""Edits that let a kernel with matrix products gain from more warps than it was written with."""

from __future__ import annotations

import re

_LAYOUT = re.compile(
    r"^(?P<alias>#\w+) = #\w+\.dpas<\{repeatCount = (?P<rows>\d+),.*executionSize = (?P<columns>\d+),.*"
    r"warpsPerCTA = \[(?P<warps>\d+), 1\], repCluster = \[1, (?P<cluster>\d+)\]",
    re.MULTILINE,
)
_RESULT = re.compile(r"= tt\.dot .* -> tensor<(\d+)x(\d+)x\w+, (#\w+)>")
_KERNEL = re.compile(
    r"^(?P<head>define spir_kernel .*ptr addrspace\(3\) [^%,]*(?P<local>%\w+)\).*\{\n)(?P<body>(?s:.*?))^\}",
    re.MULTILINE,
)
_GROUPS = "spir_func i64 @_Z14get_num_groupsj(i32"
#: All bits that an offset into local memory can have.
_OFFSET_BITS = (1 << 19) - 1


def spread_over_columns(ttgir: str) -> str:
    """Give columns to the warps for which the products have no rows left.

    Where one product feeds another, Triton stacks all warps along the rows. Those past the last row then repeat the
    others' work, and each warp still holds whole right-hand operands, so more warps free no registers. The IR must come
    straight from the pass that chose these layouts, before any other layout is derived from them.
    """
    layouts = {layout["alias"]: layout for layout in _LAYOUT.finditer(ttgir)}
    tiles = [
        (alias, int(rows) // int(layouts[alias]["rows"]), int(columns) // int(layouts[alias]["columns"]))
        for rows, columns, alias in _RESULT.findall(ttgir)
        if alias in layouts
    ]
    if not tiles:
        return ttgir
    aliases, down, across = zip(*tiles, strict=True)
    warps = int(layouts[aliases[0]]["warps"])
    side_by_side = min(warps // max(*down, 1), max(across))

    def spread(layout: re.Match[str]) -> str:
        widest = max((columns for alias, _, columns in tiles if alias == layout["alias"]), default=1)
        cluster = min(int(layout["cluster"]), max(widest // side_by_side, 1))
        start = ttgir[layout.start() : layout.start("warps")]
        return f"{start}{warps // side_by_side}, {side_by_side}], repCluster = [1, {cluster}]"

    return _LAYOUT.sub(spread, ttgir) if side_by_side > 1 else ttgir


def hide_local_alignment(llir: str) -> str:
    """Add a zero to the start of local memory, of which Intel's compiler knows only that it is not negative.

    A message can add a constant to its address for free. But where the compiler knows the address's low bits, it turns
    that sum into an `or` first, and so keeps a register for each address: hundreds, for the operands of a few products.
    """

    def hide(kernel: re.Match[str]) -> str:
        start = f"""\
  %local.groups = call {_GROUPS} 2)
  %local.count = trunc i64 %local.groups to i32
  %local.sign = ashr i32 %local.count, 31
  %local.zero = and i32 %local.sign, {_OFFSET_BITS}
  %local.start = getelementptr i8, ptr addrspace(3) {kernel["local"]}, i32 %local.zero
"""
        body = re.sub(rf"{kernel['local']}\b(?!\.)", "%local.start", kernel["body"])
        return f"{kernel['head']}{start}{body}}}"

    hidden, count = _KERNEL.subn(hide, llir)
    return f"{hidden}\ndeclare {_GROUPS})\n" if count and _GROUPS not in llir else hidden
