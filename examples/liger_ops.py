"""Liger-Kernel's unmodified ops, forward and backward, checked against PyTorch.

    xpu-core run --target pvc --report r.json examples/liger_ops.py

Install Liger with `pip install --no-deps liger-kernel`: its dependencies would replace Intel's Triton.
"""

import argparse
import sys

import torch
import torch.nn.functional as F
from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction
from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction
from liger_kernel.ops.geglu import LigerGELUMulFunction
from liger_kernel.ops.layer_norm import LigerLayerNormFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction

import xpu_core

ROWS, EPS = 16, 1e-6


def rms_norm(x, weight):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS)).to(x.dtype) * weight


def cases(width, device):
    """For each op: its name, the shapes of its inputs, Liger's function and the PyTorch formula."""
    matrix, row = (ROWS, width), (width,)
    labels = torch.randint(width, (ROWS,), device=device)
    return [
        ("rms_norm", [matrix, row], lambda x, w: LigerRMSNormFunction.apply(x, w, EPS), rms_norm),
        (
            "fused_add_rms_norm",
            [matrix, matrix, row],
            lambda x, r, w: LigerFusedAddRMSNormFunction.apply(x, r, w, EPS),
            lambda x, r, w: (rms_norm(x + r, w), x + r),
        ),
        (
            "layer_norm",
            [matrix, row, row],
            lambda x, w, b: LigerLayerNormFunction.apply(x, w, b, EPS),
            lambda x, w, b: F.layer_norm(x, row, w, b, EPS),
        ),
        ("geglu", [matrix, matrix], LigerGELUMulFunction.apply, lambda a, b: F.gelu(a, approximate="tanh") * b),
        (
            "cross_entropy",
            [matrix],
            lambda x: LigerCrossEntropyFunction.apply(x, labels, None)[0],
            lambda x: F.cross_entropy(x, labels.to(x.device)),
        ),
    ]


def outputs_and_gradients(function, inputs, rounding):
    """Liger overwrites inputs and incoming gradients, so it gets copies."""
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    outputs = function(*(leaf.clone() for leaf in leaves))
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    values = [output.detach().clone() for output in outputs]
    generator = torch.Generator().manual_seed(1)
    incoming = [torch.randn(out.shape, generator=generator).to(rounding).to(out) for out in outputs]
    return [value.cpu().double() for value in (*values, *torch.autograd.grad(outputs, leaves, incoming))]


def worst_error(liger, formula, inputs):
    """Liger's error against float64, over the allowance: twice PyTorch's own, plus one unit of rounding."""
    dtype = inputs[0].dtype
    exact = outputs_and_gradients(formula, [tensor.cpu().double() for tensor in inputs], dtype)
    eager = outputs_and_gradients(formula, inputs, dtype)
    fused = outputs_and_gradients(liger, inputs, dtype)
    ratios = [
        (ours - true).abs().max() / (2 * (theirs - true).abs().max() + torch.finfo(dtype).eps * true.abs().max())
        for ours, theirs, true in zip(fused, eager, exact, strict=True)
    ]
    return torch.stack(ratios).max().item()


def main():
    parser = argparse.ArgumentParser(description="Run Liger's ops and compare them with PyTorch.")
    parser.add_argument("--widths", type=int, nargs="+", default=[4096])
    parser.add_argument("--dtypes", nargs="+", choices=["float32", "bfloat16"], default=["float32", "bfloat16"])
    options = parser.parse_args()
    device = (xpu_core.active() or xpu_core.activate()).device.torch_type
    torch.manual_seed(0)
    wrong = 0
    for dtype in options.dtypes:
        for width in options.widths:
            for name, shapes, liger, formula in cases(width, device):
                inputs = [torch.randn(shape).to(device, getattr(torch, dtype)) for shape in shapes]
                error = worst_error(liger, formula, inputs)
                wrong += not error <= 1
                verdict = "matches PyTorch" if error <= 1 else "DIFFERS from PyTorch"
                print(f"{name:<19}{dtype:<9}{width:>6}  {verdict} ({error:.0%} of the allowed error)")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
