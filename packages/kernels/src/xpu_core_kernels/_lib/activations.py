"""The activations of gated units, for kernels and as PyTorch's functions.

Each has the form `a * gate(a)`. The gate of GELU's tanh approximation is a sigmoid too, because
`(1 + tanh(u / 2)) / 2` equals `sigmoid(u)`.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from xpu_core_kernels._lib.errors import InputError
from xpu_core_kernels._lib.kernels import exp, sigmoid

SILU, GELU, GELU_TANH = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
_LINEAR = tl.constexpr(1.5957691216057308)  # 2 * sqrt(2 / pi)
_CUBIC = tl.constexpr(0.07135481627260025)  # 0.044715 times that
_ROOT_OF_HALF = tl.constexpr(0.7071067811865476)
_NORMAL_PEAK = tl.constexpr(0.3989422804014327)  # 1 / sqrt(2 * pi)


class Activation(NamedTuple):
    code: int
    """The value of a kernel's constant ACTIVATION."""
    formula: Callable[[Tensor], Tensor]


ACTIVATIONS = {
    "silu": Activation(SILU.value, functional.silu),
    "gelu": Activation(GELU.value, functional.gelu),
    "gelu_tanh": Activation(GELU_TANH.value, partial(functional.gelu, approximate="tanh")),
}


def check_activation(op: str, activation: str) -> None:
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise InputError(f"{op}: activation is {activation!r}; pass one of {', '.join(ACTIVATIONS)}.")


@triton.jit
def gate_and_slope(a, dtype_ptr, ACTIVATION: tl.constexpr, alpha=1.0):
    """`gate(a)`, and `a` times its derivative. Their sum is the activation's derivative.

    `alpha` scales the argument of SiLU's sigmoid. The results are accurate for the dtype that `dtype_ptr` points to.
    """
    if ACTIVATION == GELU:
        gate = 0.5 + 0.5 * tl.erf(a * _ROOT_OF_HALF)
        slope = a * _NORMAL_PEAK * exp(-0.5 * a * a, dtype_ptr)
    elif ACTIVATION == GELU_TANH:
        gate, slope = sigmoid(a * (_LINEAR + _CUBIC * a * a), dtype_ptr)
        slope = slope * a * (_LINEAR + 3.0 * _CUBIC * a * a)
    else:
        gate, slope = sigmoid(alpha * a, dtype_ptr)
        slope *= alpha * a
    return gate, slope
