"""A language model's head: the linear layer that turns hidden states into logits."""

from typing import NamedTuple

import torch
from torch import Tensor

from xpu_core_kernels._lib import autocast
from xpu_core_kernels._lib.checks import check_float, check_vector, last_size
from xpu_core_kernels._lib.errors import InputError, InputTypeError
from xpu_core_kernels._lib.layout import as_matrix


class Head(NamedTuple):
    """Hidden states, and the layer that gives their logits."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None

    def cast(self) -> "Head":
        """The head with its parameters in the dtype of `x`."""
        x, weight, bias = self
        return Head(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))

    def logits(self, classes: slice, out: Tensor) -> Tensor:
        """Fill `out` with the logits of those classes, and return it."""
        if self.bias is None:
            return torch.mm(self.x, self.weight[classes].t(), out=out)
        return torch.addmm(self.bias[classes], self.x, self.weight[classes].t(), out=out)


def checked_head(op: str, head: Head, prefix: str = "", first: Tensor | None = None) -> Head:
    """Check a head, and return it with `x` as a contiguous matrix, in autocast's dtype if that is on.

    Messages put `prefix` before the arguments' names. If `first` is given, the head must be on its device.
    """
    x, weight, bias = head
    check_float(op, f"{prefix}x", x, first)
    check_float(op, f"{prefix}weight", weight, x)
    hidden = last_size(op, f"{prefix}x", x)
    if weight.dim() != 2 or weight.shape[1] != hidden:
        raise InputError(
            f"{op}: {prefix}weight has shape {tuple(weight.shape)} and {prefix}x has {tuple(x.shape)}; "
            f"pass {prefix}x first, then a weight of shape (classes, {hidden})."
        )
    if weight.shape[0] == 0:
        raise InputError(f"{op}: there are no classes in {prefix}weight; pass at least one class.")
    check_vector(op, f"{prefix}bias", bias, weight.shape[0], x)
    if autocast.is_on(x):
        x = autocast.operand(x)
    else:
        for name, tensor in (("weight", weight), ("bias", bias)):
            if tensor is not None and tensor.dtype != x.dtype:
                raise InputTypeError(
                    f"{op}: {prefix}{name} is {tensor.dtype} but {prefix}x is {x.dtype}; convert one, or use autocast."
                )
    # cuBLAS reads out of bounds when rows lie 2**30 elements apart.
    return Head(as_matrix(x).contiguous(), weight, bias)
