"""Block pointers and descriptors that Triton would access in a way that their shape does not allow.

It gives their shape and strides to the 2D block instructions after checking only some of the hardware's rules: 3.7
misses the limits of width, height and pitch, and 3.3 checks one rule for loads and none for stores. Where it gathers
instead, it tests the bounds of only the first element in each vector.
"""

from __future__ import annotations

import re

from xpu_core._triton.ir.parser import VALUE
from xpu_core._triton.ir.repairs.replacement import PLACE, Replacement
from xpu_core._triton.ir.surfaces import PADS_WITH_NAN, surfaces_of

#: Triton knows no argument to be aligned to more than this, so it gathers no wider vectors.
_VECTOR_BYTES = 16
_MAKER = re.compile(
    rf"^ *(?P<result>{VALUE}) = (?P<name>tt\.make_tensor_\w+) (?P<base>{VALUE}), (?P<shape>\[.*?\]), "
    rf"\[(?P<strides>.*?)\](?P<tail>.*?){PLACE}",
    re.MULTILINE,
)
_STACK_STORE = re.compile(r'(\btt\.descriptor_store .*)ttig\.block_io = "\w+"(?:, )?(?=.*, tensor<(?:\d+x){3})')
_PRODUCT_LAYOUT = re.compile(r"^(#\w+) = .*dpas<.*warpsPerCTA = \[(.*?)\].*C = \[(.*?)\]", re.MULTILINE)
_BLOCK_STORE = re.compile(r"^ *tt\.store .* : !tt\.ptr<tensor<(?P<shape>\w+), (?P<layout>#\w+)>>.*", re.MULTILINE)


def limit_accesses(ttir: str, *, has_block_io: bool) -> str:
    """Keep Triton from 2D blocks where they are forbidden, and from vectors that would cross a surface's edge.

    It uses either only where it can prove an alignment: that of the pitch for blocks, and of the base for vectors. So
    those come to depend on a condition that never holds. Triton cannot see that, and LLVM folds it away.
    """
    surfaces = {surface.maker.line: surface for surface in surfaces_of(ttir)}

    def limit(match: re.Match[str]) -> str:
        surface = surfaces[ttir.count("\n", 0, match.start())]
        hidden_axis = surface.row_axis if has_block_io and not surface.allows_blocks() else None
        vector_bytes = surface.edge_alignment(_VECTOR_BYTES)
        if hidden_axis is None and vector_bytes == _VECTOR_BYTES:
            return match[0]
        lines, base, strides = Replacement(match, "surface"), match["base"], match["strides"].split(", ")
        never = lines.add(f"arith.cmpi ult, {lines.add('tt.get_program_id x : i32')}, {lines.constant(0, 'i32')} : i32")
        if hidden_axis is not None:
            other = lines.constant(-1024, "i64")
            strides[hidden_axis] = lines.add(f"arith.select {never}, {other}, {strides[hidden_axis]} : i64")
        if vector_bytes < _VECTOR_BYTES:
            elements = lines.constant(vector_bytes // surface.element_bytes, "i32")
            zero = lines.add(f"arith.muli {lines.add(f'arith.extui {never} : i1 to i32')}, {elements} : i32")
            pointee = re.findall(r"<(?:tensor<[\dx]+)?(\w+)>", match["tail"].rpartition(" : ")[2])[0]
            base = lines.add(f"tt.addptr {base}, {zero} : !tt.ptr<{pointee}>, i32")
        return lines.end(f"{match['name']} {base}, {match['shape']}, [{', '.join(strides)}]{match['tail']}")

    return _MAKER.sub(limit, ttir)


def keep_nan_padding(ttgir: str) -> str:
    """Triton 3.7 copies a descriptor's padding to its loads only for a GPU with 2D block IO. Others would get zeros."""
    lines = ttgir.split("\n")
    for surface in surfaces_of(ttgir) if PADS_WITH_NAN in ttgir else ():
        for use in surface.uses if PADS_WITH_NAN in surface.maker.text else ():
            if use.name == "tt.descriptor_load" and "padding" not in lines[use.line].partition(" loc(")[0]:
                attribute = f"ttig.desc_{PADS_WITH_NAN} : i32"
                old, new = (
                    (" {", f" {{{attribute}, ")
                    if "{" in use.text.partition(" : !")[0]
                    else (" : ", f" {{{attribute}}} : ")
                )
                lines[use.line] = lines[use.line].replace(old, new, 1)
    return "\n".join(lines)


def scatter_stacks(ttgir: str) -> str:
    """Triton 3.7's 2D store takes a block's second axis for its columns, even where it has three axes or more."""
    return _STACK_STORE.sub(r"\1", ttgir)


def scatter_forbidden_stores(ttgir: str) -> str:
    """Triton 3.3 stores any block pointer in a matrix product's layout as 2D blocks, even one that is column-major.

    An unfit one gets a plain layout. So does every pointer of its type, since a loop may carry one into another.
    """
    if "dpas<" not in ttgir or not (surfaces := surfaces_of(ttgir)):
        return ttgir
    unfit = [each for each in surfaces if each.row_axis != 0 or not each.allows_blocks()]
    stores = (use.text for surface in unfit for use in surface.uses if use.name == "tt.store")
    for tile in sorted(set(re.findall(r"!tt\.ptr<(tensor<\w+, #mma\d*>)>", "\n".join(stores)))):
        ttgir = _with_plain_layout(ttgir, tile)
    return ttgir


def fence_repeated_stores(ttgir: str, barrier: str) -> str:
    """Where a product has more warps than tiles, Triton 3.3 lets all that hold a tile store it.

    One of them may then load what another has already updated.
    """
    spans = {
        alias: [int(warps) * int(size) for warps, size in zip(*(each.split(",") for each in lists), strict=True)]
        for alias, *lists in _PRODUCT_LAYOUT.findall(ttgir)
    }

    def fence(store: re.Match[str]) -> str:
        sizes = map(int, store["shape"].split("x")[:-1])
        is_repeated = any(span > size for span, size in zip(spans.get(store["layout"], ()), sizes, strict=False))
        return f"{barrier}\n{store[0]}\n{barrier}" if is_repeated else store[0]

    return _BLOCK_STORE.sub(fence, ttgir)


def _with_plain_layout(ttgir: str, tile: str) -> str:
    warps, lanes = (re.findall(rf'\.{name}" = (\d+)', ttgir)[0] for name in ("num-warps", "threads-per-warp"))
    shape = tile.partition(",")[0]
    ones = "1, " * (shape.count("x") - 2)
    order = list(reversed(range(shape.count("x"))))
    plain = (
        f"{shape}, #ttg.blocked<{{sizePerThread = [{ones}1, 1], threadsPerWarp = [{ones}1, {lanes}], "
        f"warpsPerCTA = [{ones}{warps}, 1], order = {order}}}>>"
    )

    def store(match: re.Match[str]) -> str:
        value = f"%xpu_scattered_{match.start()}"
        conversion = f"{value} = ttg.convert_layout {match['value']} : {tile} -> {plain}{match['place'] or ''}"
        return f"{conversion}\n{match['head']}{value}{match['tail']}{match['place'] or ''}"

    def load(match: re.Match[str]) -> str:
        lines = Replacement(match, "gathered")
        return lines.end(f"ttg.convert_layout {lines.add(match['load'])} : {plain} -> {tile}")

    typed = rf"[^\n]* : !tt\.ptr<{re.escape(tile)}>"
    ttgir = re.sub(rf"(?m)^ *(?P<head>tt\.store {VALUE}, )(?P<value>{VALUE})(?P<tail>{typed}){PLACE}", store, ttgir)
    ttgir = re.sub(rf"(?m)^ *(?P<result>{VALUE}) = (?P<load>tt\.load {typed}){PLACE}", load, ttgir)
    return ttgir.replace(f"<{tile}>", f"<{plain}>")
