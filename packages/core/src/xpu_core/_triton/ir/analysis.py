"""What core learns from a kernel's Triton IR, once its functions are inlined."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass

from xpu_core._triton.ir.hazards import why_unrepeatable, why_warp_bound
from xpu_core._triton.ir.parser import UnreadableError
from xpu_core._triton.ir.workload import workload_of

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
    try:
        return workload_of(ttir).live_bytes
    except UnreadableError:
        return 0
