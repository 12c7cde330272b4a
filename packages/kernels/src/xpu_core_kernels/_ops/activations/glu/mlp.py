"""A gated feed-forward block that does not save its gated product, which is a third of what it would hold.

The kernel that gives the gradients of the gate reads both factors anyway, and writes the product again.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from xpu_core_kernels._lib import autocast
from xpu_core_kernels._lib.checks import FLOATS
from xpu_core_kernels._lib.layout import empty_dense
from xpu_core_kernels._lib.modules import is_plain_linear
from xpu_core_kernels._lib.operator import is_plain, refuse_second_derivative
from xpu_core_kernels._ops.activations.glu import launch


def applies(x: Tensor, gate: nn.Linear, up: nn.Linear, down: nn.Linear) -> bool:
    """Whether the product would be saved, and nothing needs to see the three layers run."""
    return (
        not is_compiling()
        and torch.is_grad_enabled()
        and not nn.modules.module._has_any_global_hook()
        and all(is_plain_linear(layer) and layer.bias is None for layer in (gate, up, down))
        and down.weight.requires_grad
        and is_plain(x, gate.weight, up.weight, down.weight)
        and x.dtype in FLOATS
        and x.layout is torch.strided
        and not x.is_nested
        and gate.weight.shape == up.weight.shape
    )


def gated_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor, gelu: bool) -> Tensor:
    if autocast.is_on(x):
        dtype = torch.get_autocast_dtype(x.device.type)
        x, gate, up, down = (each.to(dtype) for each in (x, gate, up, down))
    with torch.no_grad():
        a, b = nn.functional.linear(x, gate), nn.functional.linear(x, up)
    # The result is filled only after all is saved, since activation checkpointing stops its second run there.
    y: Tensor = _GatedMLP.apply(x, gate, up, down, a, b, gelu)  # type: ignore[no-untyped-call]
    torch.mm(_matrix(launch.forward(a, b, gelu, a.dtype)), down.detach().t(), out=_matrix(y.detach()))
    return y


def _matrix(x: Tensor) -> Tensor:
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])


class _GatedMLP(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate: Tensor, up: Tensor, down: Tensor, a: Tensor, b: Tensor, gelu: bool
    ) -> Tensor:
        ctx.save_for_backward(x, gate, up, down, a, b)
        ctx.gelu = gelu
        return x.new_empty((*x.shape[:-1], len(down)))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("A gated MLP")
        x, gate, up, down, a, b = ctx.saved_tensors
        shape, (want_x, want_gate, want_up) = x.shape, ctx.needs_input_grad[:3]
        x, a, b, dy = map(_matrix, (x, a, b, dy))
        product = empty_dense(a, a.dtype)
        da, db = launch.gradients(dy @ down, a, b, ctx.gelu, product)
        ddown = dy.t() @ product
        del product
        dx = (da @ gate).addmm_(db, up).view(shape) if want_x else None
        return dx, da.t() @ x if want_gate else None, db.t() @ x if want_up else None, ddown, None, None, None
