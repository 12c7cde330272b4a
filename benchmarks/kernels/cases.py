"""The ops, shapes and contenders. Liger runs with its own defaults, which overwrite inputs; ours overwrite nothing."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import xpu_core_kernels
from xpu_core_kernels._lib.public import FORMULAS

Op = Callable[..., Any]
HEADS, KEY_HEADS = 32, 8


def _liger(op: str) -> Op:
    from liger_kernel.transformers import functional as liger  # Its import fails without a GPU.

    ops: dict[str, Op] = {
        "rms_norm": lambda x, weight: liger.liger_rms_norm(x, weight, 1e-6),
        "fused_add_rms_norm": lambda x, residual, weight: liger.liger_fused_add_rms_norm(x, residual, weight, 1e-6),
        "layer_norm": lambda x, weight, bias: liger.liger_layer_norm(x, weight, bias, 1e-5),
        "geglu": liger.liger_geglu,
        "swiglu": liger.liger_swiglu,
        "softmax": liger.liger_softmax,
        "rope": liger.liger_rope,
        "cross_entropy": liger.liger_cross_entropy,
        "linear_cross_entropy": liger.liger_fused_linear_cross_entropy,
    }
    return ops[op]


@dataclass(frozen=True)
class Case:
    op: str
    shape: tuple[int, ...]
    passes: int = 0
    """The fewest times that forward plus backward must move a tensor of this shape."""

    @property
    def name(self) -> str:
        return f"{self.op} {'x'.join(map(str, self.shape))}"

    def floor_bytes(self) -> int:
        heads = HEADS + KEY_HEADS if self.op == "rope" else 1
        return self.passes * heads * torch.Size(self.shape).numel() * torch.bfloat16.itemsize

    def inputs(self, device: str) -> list[Tensor]:
        """The same random arguments on every call."""
        torch.manual_seed(0)

        def normal(*shape: int, scale: float = 1.0, mean: float = 0.0) -> Tensor:
            return torch.empty(shape, device=device, dtype=torch.bfloat16).normal_(mean, scale).requires_grad_()

        rows, width = self.shape[0], self.shape[-1]
        if self.op == "rope":
            batch, length, size = self.shape
            angles = torch.randn(1, length, size // 2, device=device).repeat(1, 1, 2)
            q, k = (normal(batch, length, heads, size).detach().transpose(1, 2) for heads in (HEADS, KEY_HEADS))
            return [q.requires_grad_(), k.requires_grad_(), angles.cos().bfloat16(), angles.sin().bfloat16()]
        if self.op == "linear_cross_entropy":
            hidden = self.shape[1]
            target = torch.randint(width, (rows,), device=device)
            return [normal(rows, hidden), normal(width, hidden, scale=hidden**-0.5), target]
        if self.op == "cross_entropy":
            return [normal(rows, width), torch.randint(width, (rows,), device=device)]
        matrices = 2 if self.op in ("fused_add_rms_norm", "geglu", "swiglu") else 1
        vectors = {"rms_norm": 1, "fused_add_rms_norm": 1, "layer_norm": 2}.get(self.op, 0)
        return [normal(rows, width) for _ in range(matrices)] + [
            normal(width, scale=0.1, mean=1.0) for _ in range(vectors)
        ]

    def formula_and_ours(self) -> tuple[Op, Op]:
        return FORMULAS[self.op], getattr(xpu_core_kernels, self.op)

    def contenders(self) -> dict[str, Op]:
        formula, ours = self.formula_and_ours()
        torch.compiler.reset()
        contenders = {
            "eager": formula,
            "torch.compile": torch.compile(formula, fullgraph=True, dynamic=False),
            "Liger": _liger(self.op),
            "ours": ours,
        }
        if self.op == "linear_cross_entropy":
            contenders["ours, low_memory"] = functools.partial(ours, low_memory=True)
        return contenders


_ROWS = ((65536, 768), (16384, 4096), (8192, 16384))
BANDWIDTH = [
    *(Case("rms_norm", shape, 5) for shape in _ROWS),
    *(Case("fused_add_rms_norm", shape, 8) for shape in _ROWS),
    *(Case("layer_norm", shape, 5) for shape in _ROWS),
    Case("geglu", (8192, 14336), 8),
    Case("swiglu", (8192, 14336), 8),
    Case("cross_entropy", (8192, 32000), 3),
    Case("cross_entropy", (4096, 128256), 3),
    *(Case("softmax", shape, 5) for shape in _ROWS),
    Case("rope", (4, 4096, 128), 4),
]
LINEAR = Case("linear_cross_entropy", (8192, 4096, 128256))
SMALL = [
    *(Case(op, (8, 4096)) for op in dict.fromkeys(case.op for case in BANDWIDTH) if op != "rope"),
    Case("rope", (1, 8, 128)),
]
