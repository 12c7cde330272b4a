"""Reading and rewriting Triton IR as text, which is the one form of it that is open to Python on every version."""

from __future__ import annotations

import hashlib
import itertools
import math
import re
from collections.abc import Iterator

_VALUE = r"%[\w.$-]+"
_ASSERT = re.compile(
    rf'^[ \t]*tt\.assert (?P<value>{_VALUE}(?:#\d+)?), (?P<message>".*") : '
    r"(?:tensor<(?P<shape>(?:\d+x)+)i1>|i1)(?P<location> loc\(.*\))?\n",
    re.MULTILINE,
)
_TF32 = re.compile(r", inputPrecision = tf32(x3)?\b")
_WARP_BOUND = {
    "tt.elementwise_inline_asm": "it has inline assembly",
    "pure = false": "it calls an external function with side effects",
    "tt.atomic_cas": "it synchronises with compare-and-swap",
    "tt.print": "it prints from each thread",
    "gpu.thread_id": "it reads thread ids",
}
_UNREPEATABLE = {
    "tt.int_to_ptr": "it follows pointers that are stored in memory",
    "tt.elementwise_inline_asm": "it has inline assembly",
    "pure = false": "it calls an external function with side effects",
    "tt.print": "it prints",
}


def rewrite(ttir: str, asserts: str, strip_tf32: bool) -> str:
    """`asserts` is `keep`, `drop` or `uniform`. Without tf32 a product has full precision, which is always valid."""
    ttir = _TF32.sub("", ttir) if strip_tf32 else ttir
    if asserts == "keep" or not has_asserts(ttir):
        return ttir
    return drop_asserts(ttir) if asserts == "drop" else make_asserts_uniform(ttir)


def has_asserts(ttir: str) -> bool:
    return "tt.assert " in ttir


def drop_asserts(ttir: str) -> str:
    return _ASSERT.sub("", ttir)


def make_asserts_uniform(ttir: str) -> str:
    """Reduce each asserted tensor to one truth value, so that all threads of a program fail together.

    A launcher can then leave the kernel at a failed assert without stranding other threads at a barrier. Functions are
    all inlined, since leaving one would not leave the kernel.
    """
    names = (f"%xpu_assert_{number}" for number in itertools.count())

    def rewrite(match: re.Match[str]) -> str:
        if not match["shape"]:
            return match[0]
        shape, lines = match["shape"].split("x")[:-1], []
        value = next(names)
        lines.append(f"{value} = arith.extui {match['value']} : {_tensor(shape, 'i1')} to {_tensor(shape, 'i32')}")
        while shape:
            result, left, right, both = (next(names) for _ in range(4))
            lines += [
                f'{result} = "tt.reduce"({value}) <{{axis = {len(shape) - 1} : i32}}> ({{',
                f"^bb0({left}: i32, {right}: i32):",
                f"{both} = arith.minui {left}, {right} : i32",
                f"tt.reduce.return {both} : i32",
                f"}}) : ({_tensor(shape, 'i32')}) -> {_tensor(shape[:-1], 'i32')}",
            ]
            value, shape = result, shape[:-1]
        holds = next(names)
        lines.append(f"{holds} = arith.trunci {value} : i32 to i1")
        lines.append(f"tt.assert {holds}, {match['message']} : i1{match['location'] or ''}\n")
        return "\n".join(lines)

    return _ASSERT.sub(rewrite, ttir).replace("noinline = true", "noinline = false")


def _tensor(shape: list[str], element: str) -> str:
    return f"tensor<{'x'.join([*shape, element])}>" if shape else element


def digest(ttir: str) -> str:
    """A short hash of what the kernel computes. Moving it, in its file or to another machine, keeps it."""
    code = (re.sub(r" ?loc\((?:[^()]|\([^()]*\))*\)", "", line) for line in ttir.splitlines() if line[:4] != "#loc")
    return hashlib.sha256("\n".join(code).encode()).hexdigest()[:16]


def why_unrepeatable(ttir: str) -> str | None:
    """Why a launch on copies of the arguments could still be noticed, if it could."""
    return next((reason for text, reason in _UNREPEATABLE.items() if text in ttir), None)


def why_warp_bound(ttir: str, num_warps: int) -> str | None:
    """Why the result of an inlined kernel could change with its warps, beyond the rounding of sums."""
    if reason := next((reason for text, reason in _WARP_BOUND.items() if text in ttir), None):
        return reason
    read: set[str] = set()
    written: set[str] = set()
    for access, buffers in _memory_accesses(ttir):
        if access == "barrier":
            read, written = set(), set()
        elif access == "load":
            if buffers & written:
                return "it reads back memory that it wrote, with no barrier between"
            read |= buffers
        else:
            if num_warps == 1 and buffers & read:  # one warp runs in step, and several do not
                return "it overwrites its input, which is safe in one warp only"
            written |= buffers
    return None


def _memory_accesses(ttir: str) -> Iterator[tuple[str, set[str]]]:
    """Loads, stores and barriers in program order, each with the arguments that its pointer may come from."""
    roots: dict[str, set[str]] = {}
    everything: set[str] = set()
    for line in ttir.splitlines():
        if line.lstrip().startswith("tt.func"):
            arguments = re.findall(rf"({_VALUE}): !tt\.ptr", line)
            roots.update({name: {name} for name in arguments})
            everything.update(arguments)
        elif re.match(r"\s*(gpu|ttg|tt)\.\w*barrier", line):
            yield "barrier", set()
        elif access := re.search(rf"tt\.(load|store|atomic_rmw)\b[^%]*({_VALUE})", line):
            yield ("load" if access[1] == "load" else "store"), roots.get(access[2]) or everything
        elif "!tt.ptr" in line and (result := re.match(rf"\s*({_VALUE})(?::\d+)? = (.*)", line)):
            for carried, initial in re.findall(rf"({_VALUE}) = ({_VALUE})", result[2]):
                roots[carried] = roots.get(initial, set())
            roots[result[1]] = set().union(*(roots.get(name, set()) for name in re.findall(_VALUE, result[2])))


def peak_live_bytes(ttir: str) -> int:
    """The most bytes of data that one program must hold across a reduction, a scan or a matrix product.

    The native compiler can interleave element-wise work, but not move it past these. Only tensors that come from
    memory or from a loop count: it recomputes indices and masks.
    """
    lines = ttir.splitlines()
    last_use = {name: number for number, line in enumerate(lines) for name in re.findall(_VALUE, line)}
    data: dict[str, int] = {}
    peak = 0
    for number, line in enumerate(lines):
        if re.search(r"tt\.(reduce|scan)\"|tt\.dot ", line):
            peak = max(peak, sum(size for name, size in data.items() if last_use[name] >= number))
        result = re.match(rf"\s*({_VALUE}) = (\S+)(.*)", line)
        tensors = re.findall(r"tensor<((?:\d+x)+)(?:!tt\.ptr<)?[a-z]+(\d+)", line)
        if result and tensors and result[2] not in ("tt.broadcast", "tt.splat"):
            operands = re.findall(_VALUE, result[3])
            if result[2] in ("tt.load", "tt.dot") or any(name in data for name in operands):
                shape, bits = tensors[-1]
                data[result[1]] = math.prod(map(int, shape.split("x")[:-1])) * int(bits) // 8
    return peak
