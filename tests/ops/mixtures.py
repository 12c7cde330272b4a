"""Arguments for `moe`."""

import torch

from ops.helpers import DEVICE, F32, randn


def mixture(tokens=37, hidden=64, inner=32, count=4, k=2, dtype=F32):
    """The weights are float32, as most routers give them, and a token may choose an expert twice."""
    return [
        randn(tokens, hidden, dtype=dtype),
        randn(count, 2 * inner, hidden, dtype=dtype, scale=max(hidden, 1) ** -0.5),
        randn(count, hidden, inner, dtype=dtype, scale=max(inner, 1) ** -0.5),
        torch.randint(count, (tokens, k)).to(DEVICE),
        randn(tokens, k, scale=0.25, mean=0.5),
    ]


def transposed(matrices):
    """The same values, stored column by column."""
    return matrices.detach().mT.contiguous().mT.requires_grad_()
