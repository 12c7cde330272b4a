"""What Intel's compiler makes of the kernels, and when it is asked."""

import subprocess
import sys

import pytest
import torch

import xpu_core
import xpu_core_kernels
from xpu_core_kernels._triton import glu, loss, norm, rope, softmax

from .helpers import BF16, DEVICE, OPS, arguments, check, every_dtype, every_op, results

WIDTHS = (512, 4096, 14336, 65536)
every_target = pytest.mark.parametrize("target", ["pvc", "dg2"])
KERNELS = {
    name
    for module in (glu, loss, norm, rope, softmax)
    for name, value in vars(module).items()
    if getattr(value, "do_not_specialize", None)
}


def build(op, width, dtype, rows=2, **options):
    args = [each.detach().cpu().requires_grad_(each.requires_grad) for each in arguments(op, rows, width, dtype)]
    results(getattr(xpu_core_kernels, op), args, options)


def assert_lean(kernels):
    assert [(k.name, k.num_warps, k.grf, k.spill_bytes) for k in kernels if k.spill_bytes or k.grf != 128] == []


@every_target
@every_dtype
def test_no_kernel_spills_at_128_registers(target, dtype):
    with xpu_core.activate(device="cpu", target=target, build_only=True) as runtime:
        for op in OPS:
            for width in WIDTHS:
                build(op, width, dtype)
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


@pytest.mark.slow
@every_target
@every_dtype
def test_no_kernel_spills_at_other_widths(target, dtype):
    with xpu_core.activate(device="cpu", target=target, build_only=True) as runtime:
        for op in OPS:
            for width in (64, 123, 768, 2048, 4231, 8192):
                build(op, width, dtype)
        assert_lean(runtime.report().kernels)


@every_op
@pytest.mark.parametrize("width", [100, 512])
def test_the_row_count_causes_no_build(op, width):
    with xpu_core.activate(device="cpu", target="pvc", build_only=True) as runtime:
        build(op, width, BF16, rows=7)
        first = len(runtime.report().kernels)
        for rows in (1, 8, 9, 16, 1000):
            build(op, width, BF16, rows)
        assert len(runtime.report().kernels) == first > 0


@pytest.mark.parametrize("op", ["fused_add_rms_norm", "layer_norm", "cross_entropy"])
def test_the_tiles_for_an_intel_gpu_give_right_results(op):
    with xpu_core.activate(**({"target": "pvc"} if DEVICE == "cpu" else {})):
        check(op, *arguments(op, rows=37, width=512, dtype=BF16))


@pytest.mark.slow
@every_target
@every_op
@pytest.mark.parametrize("width", [123, 4096, 14336])
def test_all_tiles_for_an_intel_gpu_give_right_results(target, op, width):
    with xpu_core.activate(**({"target": target} if DEVICE == "cpu" else {})):
        check(op, *arguments(op, rows=19, width=width, dtype=BF16))


def test_import_changes_nothing_and_a_first_call_activates():
    script = """
import os, sys, torch, xpu_core, _xpu_core_kernels_plugin
before = dict(os.environ)
import xpu_core_kernels
assert xpu_core.active() is None and dict(os.environ) == before and "transformers" not in sys.modules
torch.testing.assert_close(xpu_core_kernels.softmax(torch.zeros(2, 64)), torch.full((2, 64), 1 / 64))
assert xpu_core.active() is not None
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_plugin_entry_point_imports_no_torch():
    script = """
import importlib.metadata, sys
importlib.metadata.entry_points(group="xpu_core")["kernels"].load()
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
