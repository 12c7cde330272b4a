"""Builds every kernel with Intel's compiler."""

import sys

import torch

import xpu_core
import xpu_core_kernels
from ops.helpers import OPS, arguments, results

WIDTHS = (512, 4096, 14336, 65536)
KERNELS = {
    name
    for path, module in list(sys.modules.items())
    if path.startswith("xpu_core_kernels._ops.")
    and not any(kind in path for kind in (".experts", ".linears", ".attention"))
    for name, value in vars(module).items()
    if getattr(value, "do_not_specialize", None)
}


def build(op, width, dtype, rows=2, **options):
    args = [each.detach().cpu().requires_grad_(each.requires_grad) for each in arguments(op, rows, width, dtype)]
    results(getattr(xpu_core_kernels, op), args, options)


def assert_lean(kernels):
    assert [(k.name, k.num_warps, k.grf, k.spill_bytes) for k in kernels if k.spill_bytes or k.grf > 128] == []


def check_model_widths(target, dtype):
    with xpu_core.activate(device="cpu", target=target, build_only=True) as runtime:
        for op in OPS:
            for width in WIDTHS:
                build(op, width, dtype)
        for op in ("fused_add_rms_norm", "layer_norm", "softmax"):
            build(op, 4099, dtype)
        for size in (64, 128):
            build("rope", size, dtype)
        for op in ("cross_entropy", "linear_cross_entropy"):
            for classes in (32000, 50257, 128256, 262144):
                build(op, classes, dtype)
        options = {"label_smoothing": 0.1, "softcap": 30.0, "z_loss": 1e-4, "weight": torch.ones(262144)}
        build("cross_entropy", 262144, dtype, **options)
        kernels = runtime.report().kernels
    assert {kernel.name for kernel in kernels} == KERNELS
    assert_lean(kernels)


def check_other_widths(target, dtype):
    with xpu_core.activate(device="cpu", target=target, build_only=True) as runtime:
        for op in OPS:
            for width in (41, 64, 72, 123, 768, 2048, 4231, 8192, 50257):
                build(op, width, dtype)
        assert_lean(runtime.report().kernels)


def check_options(target, dtype):
    def run(op, *shapes, view=lambda x: (x,), **options):
        args = [part for shape in shapes for part in view(torch.zeros(shape, dtype=dtype, requires_grad=True))]
        results(getattr(xpu_core_kernels, op), args, options)

    with xpu_core.activate(device="cpu", target=target, build_only=True) as runtime:
        for width in (2880, 1001):
            run("swiglu", (2, 2 * width))
            run("swiglu", (2, 2 * width), view=lambda x: (x[:, ::2], x[:, 1::2]), limit=7.0, alpha=1.702, offset=1.0)
            build("geglu", width, dtype, approximate="none")
        for width, size in ((128, 128), (8192, 1024), (8192, 8192), (3003, 1001)):
            build("gated_rms_norm", width, dtype, group_size=size, norm_before_gate=False)
        for size, table, options in (
            (256, (1, 2, 64), {}),
            (128, (1, 2, 128), {"interleaved": True}),
            (128, (3, 1, 2, 128), {"sections": (16, 24, 24)}),
        ):
            heads = [torch.zeros(1, 2, 2, size, dtype=dtype, requires_grad=True) for _ in range(2)]
            results(xpu_core_kernels.rope, [*heads, *torch.zeros(2, *table, dtype=dtype)], options)
        for size, rotated, in_place in ((59, 59, False), (243, 60, False), (36, 36, False), (256, 64, True)):
            heads = [torch.zeros(1, 2, 8, size, dtype=dtype).transpose(1, 2) for _ in range(2)]
            xpu_core_kernels.rope(*heads, *torch.zeros(2, 1, 2, rotated, dtype=dtype), in_place=in_place)
        assert_lean(runtime.report().kernels)
