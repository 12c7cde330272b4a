"""A gated feed-forward block that does not save its gated product, which is a third of what it would hold.

The kernel that gives the gradients of the gate reads both factors anyway, and writes the product again.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from xpu_core_kernels._lib import autocast
from xpu_core_kernels._lib.activations import check_activation
from xpu_core_kernels._lib.checks import FLOATS
from xpu_core_kernels._lib.layout import as_matrix
from xpu_core_kernels._lib.modules import is_plain_linear
from xpu_core_kernels._lib.operator import is_plain, refuse_second_derivative
from xpu_core_kernels._lib.public import public
from xpu_core_kernels._ops.activations.glu import launch
from xpu_core_kernels._ops.activations.glu.units import geglu, swiglu


def feed_forward(x: Tensor, gate: nn.Module, up: nn.Module | None, down: nn.Module, activation: str) -> Tensor:
    """`down(activation(gate(x)) * up(x))`. Without `up`, the halves of `gate(x)` are both factors."""
    check_activation("feed_forward", activation)
    if _applies(x, gate, up, down):
        return _recomputing(x, gate, up, down, activation)
    a, b = gate(x), None if up is None else up(x)
    product = (
        swiglu(a, b) if activation == "silu" else geglu(a, b, approximate="none" if activation == "gelu" else "tanh")
    )
    y: Tensor = down(product)
    return y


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
        return feed_forward(x, self.gate_proj, self.up_proj, self.down_proj, "silu")


@public
class GEGLUMLP(_GatedMLP):
    """The feed-forward block of Gemma."""

    def forward(self, x: Tensor) -> Tensor:
        return feed_forward(x, self.gate_proj, self.up_proj, self.down_proj, "gelu_tanh")


def _applies(x: Tensor, gate: Any, up: Any, down: Any) -> bool:
    """Whether the product would be saved, and nothing needs to see the layers run."""
    layers = (gate, down) if up is None else (gate, up, down)
    return (
        not is_compiling()
        and torch.is_grad_enabled()
        and all(is_plain_linear(layer) and layer.bias is None for layer in layers)
        and down.weight.requires_grad
        and is_plain(x, *[layer.weight for layer in layers])
        and x.dtype in FLOATS
        and x.layout is torch.strided
        and not x.is_nested
        and (len(gate.weight) % 2 == 0 if up is None else gate.weight.shape == up.weight.shape)
    )


def _recomputing(x: Tensor, gate_layer: Any, up_layer: Any, down_layer: Any, activation: str) -> Tensor:
    gate, up, down = gate_layer.weight, None if up_layer is None else up_layer.weight, down_layer.weight
    x, gate, up = autocast.operands(x, gate, up)
    down = autocast.operand(down)
    with torch.no_grad():
        a = as_matrix(nn.functional.linear(x, gate))
        b = None if up is None else as_matrix(nn.functional.linear(x, up))
    # The result is filled only after all is saved, since activation checkpointing stops its second run there.
    y: Tensor = _Recomputing.apply(x, gate, up, down, a, b, activation)  # type: ignore[no-untyped-call]
    torch.mm(launch.forward(a, b, a.dtype, launch.Unit(activation)), down.detach().t(), out=as_matrix(y.detach()))
    return y


class _Recomputing(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate: Tensor, up: Tensor | None, down: Tensor, a: Tensor, b: Tensor | None, activation: str
    ) -> Tensor:
        ctx.save_for_backward(x, gate, up, down, a, b)
        ctx.activation = activation
        return x.new_empty((*x.shape[:-1], len(down)))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("A gated MLP")
        x, gate, up, down, a, b = ctx.saved_tensors
        shape, (want_x, want_gate, want_up) = x.shape, ctx.needs_input_grad[:3]
        x, dy = as_matrix(x), as_matrix(dy)
        product = launch.empty_product(a, b, a.dtype)
        da, db = launch.gradients(dy @ down, a, b, product, launch.Unit(ctx.activation))
        ddown = dy.t() @ product
        del product
        dx = (da @ gate if up is None else (da @ gate).addmm_(db, up)).view(shape) if want_x else None
        return dx, da.t() @ x if want_gate else None, db.t() @ x if want_up else None, ddown, None, None, None
