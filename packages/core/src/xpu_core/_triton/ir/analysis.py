"""What core learns from a kernel's Triton IR, once its functions are inlined."""

from __future__ import annotations

import hashlib
import math
import re
from dataclasses import dataclass

from xpu_core._triton.ir.hazards import why_unrepeatable, why_warp_bound

_VALUE = r"%[\w.$-]+"
# A vector load in LLVM IR. Without any, each element also needs its own address and mask, doubling the live bytes.
_WIDE_LOAD = re.compile(r"load <(?!1 )\d+ x \w+>, ptr addrspace\(1\)|<(?!1 )\d+ x \w+> @\S*Predicated_?Load")


@dataclass(frozen=True)
class Analysis:
    digest: str
    #: Why changing the warp count could change the result, or None if it is safe.
    warp_bound: str | None
    #: Why timing the kernel on copies of its arguments could have side effects, or None if it is safe.
    unrepeatable: str | None
    live_bytes: int


def analyse(ttir: str, num_warps: int, llir: str = "") -> Analysis:
    live_bytes = _peak_live_bytes(ttir) * (2 if llir and not _WIDE_LOAD.search(llir) else 1)
    return Analysis(digest(ttir), why_warp_bound(ttir, num_warps), why_unrepeatable(ttir), live_bytes)


def digest(ttir: str) -> str:
    """A short hash of the IR without source locations, so that moving the kernel does not change it."""
    code = (re.sub(r" ?loc\((?:[^()]|\([^()]*\))*\)", "", line) for line in ttir.splitlines() if line[:4] != "#loc")
    return hashlib.sha256("\n".join(code).encode()).hexdigest()[:16]


def _peak_live_bytes(ttir: str) -> int:
    """An estimate of the most bytes that one program keeps live across a reduction, a scan or a dot.

    The native compiler can interleave element-wise work, but cannot move it past these operations. Only tensors that
    derive from a load or a dot count, since the compiler recomputes indices and masks.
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
