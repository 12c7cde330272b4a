"""What `xpu-core doctor --ops` compiles: a gather, element-wise work, and reductions along rows and across them."""

from __future__ import annotations

import torch
from torch import Tensor

import xpu_core


def _block(x: Tensor, table: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
    hidden = torch.nn.functional.silu(x) + table[rows]
    return hidden * torch.rsqrt(hidden.square().mean(-1, keepdim=True) + 1e-6) * weight


def _compiled(*arguments: Tensor) -> Tensor:
    """On CUDA, graphs are left to plain Inductor."""
    result, runtime = torch.compile(_block, fullgraph=True)(*arguments), xpu_core.active()
    if not result.is_cuda and not (runtime and any(kernel.origin == "inductor" for kernel in runtime.report().kernels)):
        raise xpu_core.XpuCoreError("torch.compile built no kernel through xpu-core. Is it disabled by a variable?")
    return result


def _arguments(large: bool) -> list[Tensor]:
    x, weight = torch.randn(37, 1000, requires_grad=True), torch.randn(1000, requires_grad=True)
    return [x, torch.randn(11, 1000), torch.randint(11, (37,)), weight]


COMPILED_GRAPH = xpu_core.SelfTest(_compiled, _block, _arguments)
