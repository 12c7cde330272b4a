"""When kernels are built, and with which tiles."""

import subprocess
import sys

import pytest

import xpu_core
from ops.helpers import BF16, DEVICE, arguments, check, every_op
from ops.spills import build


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
@pytest.mark.parametrize("target", ["pvc", "dg2"])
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


def test_the_benchmark_checks_results_without_a_gpu(request):
    script = request.config.rootpath / "benchmarks" / "kernels" / "run.py"
    output = subprocess.run([sys.executable, script, "--check"], check=True, stdout=subprocess.PIPE, text=True).stdout
    assert "rms_norm 8x4096" in output


@pytest.mark.slow
@pytest.mark.parametrize("target", ["pvc", "mtl"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(("rows", "width"), [(600, 100), (70, 16400)])
def test_the_losses_of_many_rows_are_merged_rightly_with_an_intel_gpus_tiles(target, reduction, rows, width):
    args = arguments("cross_entropy", rows=rows, width=width)
    weight = args[0].detach()[0].abs()
    with xpu_core.activate(**({"target": target} if DEVICE == "cpu" else {})):
        check("cross_entropy", *args, reduction=reduction)
        check("cross_entropy", *args, reduction=reduction, weight=weight, label_smoothing=0.1, z_loss=0.01)
