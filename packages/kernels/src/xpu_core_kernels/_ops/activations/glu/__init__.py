"""GEGLU and SwiGLU."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from xpu_core_kernels._lib.checks import check_float, common_shape, promoted
from xpu_core_kernels._lib.layout import empty_dense
from xpu_core_kernels._lib.operator import define
from xpu_core_kernels._lib.public import formula_of, public
from xpu_core_kernels._ops.activations.glu import launch, mlp


@public
def geglu(a: Tensor, b: Tensor) -> Tensor:
    """`torch.nn.functional.gelu(a, approximate="tanh") * b`."""
    return _glu("geglu", a, b, True)


@public
def swiglu(a: Tensor, b: Tensor) -> Tensor:
    """`torch.nn.functional.silu(a) * b`."""
    return _glu("swiglu", a, b, False)


class _GatedMLP(nn.Module):
    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias, device, dtype)


@public
class SwiGLUMLP(_GatedMLP):
    """The feed-forward block of Llama, Mistral and Qwen."""

    def forward(self, x: Tensor) -> Tensor:
        return _feed_forward(self, x, gelu=False)


@public
class GEGLUMLP(_GatedMLP):
    """The feed-forward block of Gemma."""

    def forward(self, x: Tensor) -> Tensor:
        return _feed_forward(self, x, gelu=True)


def _feed_forward(block: _GatedMLP, x: Tensor, gelu: bool) -> Tensor:
    gate, up, down = block.gate_proj, block.up_proj, block.down_proj
    if mlp.applies(x, gate, up, down):
        return mlp.gated_mlp(x, gate.weight, up.weight, down.weight, gelu)
    y: Tensor = down((geglu if gelu else swiglu)(gate(x), up(x)))
    return y


@formula_of("geglu")
def _geglu_formula(a: Tensor, b: Tensor) -> Tensor:
    return functional.gelu(a, approximate="tanh") * b


@formula_of("swiglu")
def _swiglu_formula(a: Tensor, b: Tensor) -> Tensor:
    return functional.silu(a) * b


def _glu(op: str, a: Tensor, b: Tensor, gelu: bool) -> Tensor:
    check_float(op, "a", a)
    check_float(op, "b", b, a)
    dtype = promoted(a, b)
    if a.shape != b.shape:
        shape = common_shape(op, "a and b", a.shape, b.shape)
        a, b = a.expand(shape), b.expand(shape)
    return _glu_op(a, b, gelu, dtype)


def _allocate(a: Tensor, b: Tensor, gelu: bool, dtype: torch.dtype) -> Tensor:
    return empty_dense(a, dtype)


def _forward(a: Tensor, b: Tensor, gelu: bool, dtype: torch.dtype) -> Tensor:
    return launch.forward(a, b, gelu, dtype)


def _allocate_gradients(dy: Tensor, a: Tensor, b: Tensor, gelu: bool) -> tuple[Tensor, Tensor]:
    return empty_dense(a, a.dtype), empty_dense(b, b.dtype)


def _gradients(dy: Tensor, a: Tensor, b: Tensor, gelu: bool) -> tuple[Tensor, Tensor]:
    return launch.gradients(dy, a, b, gelu)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], inputs[1])
    ctx.gelu = inputs[2]


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
    a, b = ctx.saved_tensors
    return _gradients_op(dy, a, b, ctx.gelu)


_gradients_op = define("glu_backward", _gradients, _allocate_gradients, 3)
_glu_op = define("glu", _forward, _allocate, 2, _save, _backward)
