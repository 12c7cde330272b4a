"""bitsandbytes' 4-bit linear layers. For a few rows, ours multiplies straight from the packed weight."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from xpu_core_kernels._hf.classes import stock_class
from xpu_core_kernels._hf.leaves import leaf
from xpu_core_kernels._hf.proof.purity import UnprovenError
from xpu_core_kernels._hf.wrappers import replaces
from xpu_core_kernels._lib import autocast
from xpu_core_kernels._lib.checks import FLOATS
from xpu_core_kernels._lib.modules import has_hooks
from xpu_core_kernels._lib.origins import home_of
from xpu_core_kernels._ops.linears.few_rows import MAX_ROWS
from xpu_core_kernels._ops.linears.linear_4bit import linear_4bit
from xpu_core_kernels._ops.linears.weights import Weight4bit

_HOME = "bitsandbytes.nn.modules"
_linear_4bit = leaf(linear_4bit)


def is_4bit(module: nn.Module) -> bool:
    return _HOME in sys.modules and isinstance(module, sys.modules[_HOME].Linear4bit)


def is_plain_4bit(layer: Any) -> bool:
    """Whether calling the layer only multiplies by its 4-bit weight."""
    is_stock = is_4bit(layer) and home_of(stock_class(type(layer)).forward) == _HOME
    return is_stock and "forward" not in vars(layer) and not has_hooks(layer)


def weight_of(layer: Any) -> Weight4bit | None:
    """None unless it is quantized, in the form that our kernels read. FSDP leaves the state only on the layer."""
    packed = layer.weight
    state = getattr(packed, "quant_state", None) or layer.quant_state
    if state is None or getattr(state, "packing_format_for_cpu", False):
        return None
    with torch._C.DisableTorchFunctionSubclass():  # That of Params4bit matters only for splitting it, and is slow.
        return Weight4bit.of(packed, state)


def product_dtype(layer: Any, x: Tensor) -> torch.dtype:
    """The dtype in which the layer multiplies. If it was given none, its first input decides, as in bitsandbytes."""
    if not layer.compute_type_is_set:
        layer.set_compute_type(x)
        layer.compute_type_is_set = True
    return torch.get_autocast_dtype(x.device.type) if autocast.is_on(x) else layer.compute_dtype or x.dtype


def forward_4bit(layer: nn.Module) -> Callable[..., Tensor]:
    if home_of(type(layer).forward) != _HOME:
        raise UnprovenError("its forward method is not bitsandbytes' own")
    return _fused(type(layer).forward)


@functools.cache
def _fused(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @replaces(original)
    def forward(self: Any, x: Tensor) -> Tensor:
        if is_compiling() or torch.is_grad_enabled() or not _is_decoding(self, x):
            return original(self, x)
        # The kernel accumulates in float32, so it has no use for the layer's `compute_dtype`.
        y: Tensor = _linear_4bit(x, self.weight, self.weight.quant_state, self.bias)
        return y.to(x.dtype)

    return forward


def _is_decoding(layer: Any, x: Tensor) -> bool:
    """Whether the input has few rows, and the layer is in the state that our kernel reads."""
    state = getattr(layer.weight, "quant_state", None)
    is_packed = state is not None and not getattr(state, "packing_format_for_cpu", False)
    return is_packed and x.dtype in FLOATS and 0 < x.numel() <= MAX_ROWS * layer.in_features
