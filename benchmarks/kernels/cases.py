"""The ops, shapes and contenders. Liger runs with its own defaults, which overwrite inputs; ours overwrite nothing."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor

import xpu_core_kernels
from xpu_core_kernels._lib.public import FORMULAS

Op = Callable[..., Any]
HEADS, KEY_HEADS = 32, 8
TENSOR_BYTES = 128 * 2**20
#: The fewest times that forward plus backward must move a tensor of the case's shape.
PASSES = {
    "rms_norm": 5,
    "fused_add_rms_norm": 8,
    "layer_norm": 5,
    "softmax": 5,
    "cross_entropy": 3,
    "geglu": 8,
    "swiglu": 8,
    "rope": 4,
}
_OTHER_PASSES = {"relu_squared": 5, "gated_rms_norm": 8}
#: The ops that need a row after its sum, and the float32 sums over all rows that their backward pass also holds.
_SUMS_OF_PARAMETERS = {"rms_norm": 1, "fused_add_rms_norm": 1, "layer_norm": 2, "softmax": 0}
_HIDDEN_SIZES = (768, 1152, 4096, 5120)
_MODEL_WIDTHS = {
    "softmax": (197, 2048, 50257),
    "cross_entropy": (1000, 32000, 50257, 128256),
    "geglu": (9216,),
    "swiglu": (14336,),
    "rope": (64, 128),
}


class Variant(NamedTuple):
    """An op or an option that runs at the widths of real models only."""

    op: str
    widths: tuple[int, ...]
    options: tuple[tuple[str, Any], ...] = ()


VARIANTS = {
    "swiglu, packed": Variant("swiglu", (768, 8192, 13696)),
    "swiglu, clamped": Variant("swiglu", (2880,), (("limit", 7.0), ("alpha", 1.702), ("offset", 1.0))),
    "geglu, exact": Variant("geglu", (1152, 16384), (("approximate", "none"),)),
    "relu_squared": Variant("relu_squared", (9216, 21504)),
    "gated_rms_norm": Variant("gated_rms_norm", (128,)),
    "gated_rms_norm, gate first": Variant("gated_rms_norm", (1536, 3072, 8192), (("norm_before_gate", False),)),
    "gated_rms_norm, groups": Variant("gated_rms_norm", (8192,), (("norm_before_gate", False), ("group_size", 1024))),
    "rope, partial": Variant("rope", (96, 256)),
    "rope, partial, in place": Variant("rope", (96, 256)),
    "rope, interleaved": Variant("rope", (64, 128), (("interleaved", True),)),
    "rope, sections": Variant("rope", (128,), (("sections", (16, 24, 24)),)),
}

#: Where PyTorch has one op for what the formula spells out.
_SINGLE_OPS: dict[str, Op] = {
    "rms_norm": lambda x, weight: torch.rms_norm(x, weight.shape, weight, 1e-6),
    "fused_add_rms_norm": lambda x, rest, weight: (torch.rms_norm(x := x + rest, weight.shape, weight, 1e-6), x),
}


def _liger(op: str) -> Op | None:
    """Its op or variant of that name, if it has one."""
    from liger_kernel.ops.swiglu import LigerFusedGateUpSiLUMulFunction  # Its import fails without a GPU.
    from liger_kernel.transformers import functional as liger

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
        "swiglu, packed": LigerFusedGateUpSiLUMulFunction.apply,
        "relu_squared": liger.liger_relu_squared,
        "rope, partial": liger.liger_rope,
        "rope, partial, in place": liger.liger_rope,
        "rope, sections": lambda *args: liger.liger_qwen2vl_mrope(*args, dict(VARIANTS[op].options)["sections"]),
    }
    return ops.get(op)


@dataclass(frozen=True)
class Case:
    op: str
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16
    #: Whether the head of `linear_cross_entropy` needs no gradient.
    frozen: bool = False
    #: A key of `VARIANTS`, or nothing.
    variant: str = ""

    @property
    def kind(self) -> str:
        return self.variant or self.op

    @property
    def name(self) -> str:
        remarks = " float32" * (self.dtype == torch.float32) + ", frozen head" * self.frozen
        return f"{self.kind} {'x'.join(map(str, self.shape))}{remarks}"

    def floor_bytes(self, core_bytes: float = math.inf) -> int:
        """The fewest bytes that must move, if a row is read again where a core cannot hold what is needed of it."""
        width, heads = self.shape[-1], HEADS + KEY_HEADS if self.op == "rope" else 1
        passes = (PASSES | _OTHER_PASSES)[self.op]
        if self.op in _SUMS_OF_PARAMETERS:
            row = width * self.dtype.itemsize
            passes += (row > core_bytes) + 2 * (2 * row + 4 * width * _SUMS_OF_PARAMETERS[self.op] > core_bytes)
        return passes * heads * math.prod(self.shape) * self.dtype.itemsize

    def inputs(self, device: str) -> list[Tensor]:
        """The same random arguments on every call."""
        torch.manual_seed(0)

        def normal(*shape: int, scale: float = 1.0, mean: float = 0.0) -> Tensor:
            return torch.empty(shape, device=device, dtype=self.dtype).normal_(mean, scale).requires_grad_()

        rows, width = self.shape[0], self.shape[-1]
        if self.op == "rope":
            batch, length, size = self.shape
            rotated = size // 4 if self.variant.startswith("rope, partial") else size
            tables = (3, batch) if self.variant == "rope, sections" else (1,)
            angles = torch.randn(*tables, length, (rotated + 1) // 2, device=device).tile(2)[..., :rotated]
            q, k = (normal(batch, length, heads, size).detach().transpose(1, 2) for heads in (HEADS, KEY_HEADS))
            return [q.requires_grad_(), k.requires_grad_(), angles.cos().to(self.dtype), angles.sin().to(self.dtype)]
        if self.op == "linear_cross_entropy":
            hidden = self.shape[1]
            target = torch.randint(width, (rows,), device=device)
            return [
                normal(rows, hidden),
                normal(width, hidden, scale=hidden**-0.5).requires_grad_(not self.frozen),
                target,
            ]
        if self.op == "cross_entropy":
            return [normal(rows, width), torch.randint(width, (rows,), device=device)]
        if self.variant == "swiglu, packed":
            return [normal(rows, 2 * width)]
        if self.variant == "swiglu, clamped":
            both = normal(rows, 2 * width, scale=4.0).detach()
            return [both[:, ::2].requires_grad_(), both[:, 1::2].requires_grad_()]
        matrices = 2 if self.op in ("fused_add_rms_norm", "gated_rms_norm", "geglu", "swiglu") else 1
        vectors = {"rms_norm": 1, "fused_add_rms_norm": 1, "gated_rms_norm": 1, "layer_norm": 2}.get(self.op, 0)
        return [normal(rows, width) for _ in range(matrices)] + [
            normal(width, scale=0.1, mean=1.0) for _ in range(vectors)
        ]

    def formula_and_ours(self) -> tuple[Op, Op]:
        formula, ours = FORMULAS[self.op], getattr(xpu_core_kernels, self.op)
        if self.variant and (options := dict(VARIANTS[self.variant].options)):
            return functools.partial(formula, **options), functools.partial(ours, **options)
        return formula, ours

    def contenders(self) -> dict[str, Op]:
        formula, ours = self.formula_and_ours()
        contenders = {
            "PyTorch": _SINGLE_OPS.get(self.op, formula),
            "torch.compile": torch.compile(formula, fullgraph=True, dynamic=False),
            "Liger": _liger(self.kind),
            "ours": ours,
        }
        if self.op == "linear_cross_entropy":
            contenders["ours, low_memory"] = functools.partial(ours, low_memory=True)
        if self.variant.endswith("in place"):
            contenders["ours"] = functools.partial(ours, in_place=True)
        return {name: op for name, op in contenders.items() if op is not None}


def sweep(seed: int, drawn: int) -> list[Case]:
    """For each op, the widths of real models, and `drawn` more: one from each equal stretch of the logarithm.

    A third of those are odd and the rest multiples of 8, and every fifth is in float32. The variants follow.
    """
    random, cases = Random(seed), []
    for op in PASSES:
        # Rope's width is the size of a head.
        low, high = (32, 512) if op == "rope" else (32, 262144)
        shapes = [(width, torch.bfloat16) for width in _MODEL_WIDTHS.get(op, _HIDDEN_SIZES)]
        for index in range(drawn):
            width, turn = int(low * (high / low) ** ((index + random.random()) / drawn)), index + seed
            dtype = torch.float32 if turn % 5 == 0 else torch.bfloat16
            shapes.append((width | 1 if turn % 3 == 0 else width // 8 * 8, dtype))
        for width, dtype in sorted(dict.fromkeys(shapes), key=lambda each: each[0]):
            cases.append(sized(op, width, dtype))
    variants = [(name, variant.op, width) for name, variant in VARIANTS.items() for width in variant.widths]
    return cases + [sized(op, width, torch.bfloat16, name) for name, op, width in variants]


def sized(op: str, width: int, dtype: torch.dtype, variant: str = "") -> Case:
    rows = math.ceil(TENSOR_BYTES / dtype.itemsize / width)
    shape = (4, math.ceil(rows / 4 / HEADS), width) if op == "rope" else (rows, width)
    return Case(op, shape, dtype, variant=variant)


LINEAR = [
    Case("linear_cross_entropy", (8192, 4096, 128256)),
    Case("linear_cross_entropy", (1024, 64, 262144), frozen=True),
]
SMALL = [Case(op, (1, 8, 128) if op == "rope" else (8, 4096)) for op in PASSES]
