"""GEGLU and SwiGLU."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from xpu_core_kernels._lib.checks import check_float, common_shape, promoted
from xpu_core_kernels._lib.device import device_of
from xpu_core_kernels._lib.layout import as_rows, ceil_div, empty_dense, vector_size
from xpu_core_kernels._lib.operator import define
from xpu_core_kernels._lib.public import formula_of, public
from xpu_core_kernels._lib.tiles import Budget, Tiling
from xpu_core_kernels._ops.activations.glu.kernels import glu_backward, glu_forward

_GLU = Tiling(cuda=lambda room: Budget(8, 8, 8), intel=lambda gpu: gpu.stacked_rows(2))
_NARROWEST_ROW = 128
"""Narrower strided rows would leave most of each program idle, so they are copied together instead."""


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
        y: Tensor = self.down_proj(swiglu(self.gate_proj(x), self.up_proj(x)))
        return y


@public
class GEGLUMLP(_GatedMLP):
    """The feed-forward block of Gemma."""

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.down_proj(geglu(self.gate_proj(x), self.up_proj(x)))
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


def _launch(kernel: Any, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...], gelu: bool) -> None:
    first = inputs[0]
    elements = first.numel()
    if not elements:
        return
    # Dense inputs are one long row. The last dimension still sets the vector size, so that row counts cause no build.
    sizes = last = first.shape[-1] if first.dim() else 1
    width, strides = elements, [0] * len(inputs)
    for tensor in inputs:
        if not tensor.is_contiguous():
            width = last if last >= _NARROWEST_ROW else elements
            inputs, spacings = zip(*[as_rows(each, width) for each in inputs], strict=True)
            if width == last:
                strides = list(spacings)
                for stride in strides:
                    sizes |= stride
            break
    device = device_of(first)
    tile = device.tile(_GLU, 1 << 30, first.itemsize)
    blocks = ceil_div(width, tile.columns)
    device.launch(
        kernel,
        elements // width * blocks,
        tile.warps,
        inputs + outputs,
        (width, blocks, *strides),
        (gelu, tile.columns, vector_size(sizes)),
    )


def _allocate(a: Tensor, b: Tensor, gelu: bool, dtype: torch.dtype) -> Tensor:
    return empty_dense(a, dtype)


def _forward(a: Tensor, b: Tensor, gelu: bool, dtype: torch.dtype) -> Tensor:
    y = empty_dense(a, dtype)
    _launch(glu_forward, (a, b), (y,), gelu)
    return y


def _allocate_gradients(dy: Tensor, a: Tensor, b: Tensor, gelu: bool) -> tuple[Tensor, Tensor]:
    return empty_dense(a, a.dtype), empty_dense(b, b.dtype)


def _gradients(dy: Tensor, a: Tensor, b: Tensor, gelu: bool) -> tuple[Tensor, Tensor]:
    outputs = _allocate_gradients(dy, a, b, gelu)
    _launch(glu_backward, (dy, a, b), outputs, gelu)
    return outputs


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], inputs[1])
    ctx.gelu = inputs[2]


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
    a, b = ctx.saved_tensors
    return _gradients_op(dy, a, b, ctx.gelu)


_gradients_op = define("glu_backward", _gradients, _allocate_gradients, 3)
_glu_op = define("glu", _forward, _allocate, 2, _save, _backward)
