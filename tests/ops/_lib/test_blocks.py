"""Rows that are held as several blocks. Only tiles for NVIDIA GPUs do that, so here any device is given those."""

import functools

import pytest
import torch

import xpu_core
from ops.helpers import BF16, DEVICE, F32, arguments, check
from ops.spills import build
from xpu_core_kernels._lib import device
from xpu_core_kernels._lib.tiles import choose, cuda_budgets
from xpu_core_kernels._ops.activations.softmax import _SOFTMAX_BACKWARD, _SOFTMAX_FORWARD
from xpu_core_kernels._ops.norms.launch import _NORM_FORWARD

ROW_OPS = ["rms_norm", "fused_add_rms_norm", "layer_norm", "softmax", "cross_entropy"]


@pytest.fixture
def cuda_tiles(monkeypatch):
    made = device.Device.__init__

    def init(self, where):
        made(self, where)
        self._budgets = functools.partial(cuda_budgets, 0)

    monkeypatch.setattr(device.Device, "__init__", init)
    monkeypatch.setattr(device, "_devices", {})


@pytest.mark.usefixtures("cuda_tiles")
@pytest.mark.parametrize("op", ["layer_norm", "softmax", "cross_entropy"])
def test_a_row_of_several_blocks_and_ends(op):
    check(op, *arguments(op, rows=37, width=301, dtype=BF16))


@pytest.mark.slow
@pytest.mark.usefixtures("cuda_tiles")
@pytest.mark.parametrize("op", ROW_OPS)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("width", [45, 48, 88, 147, 200, 301, 1152, 2501, 5120, 12288, 20000, 50257])
def test_every_kind_of_tile(op, dtype, width):
    check(op, *arguments(op, rows=37, width=width, dtype=dtype))


@pytest.mark.slow
@pytest.mark.usefixtures("cuda_tiles")
def test_a_label_in_every_column_of_capped_logits():
    target = torch.arange(8 * 101, device=DEVICE) // 8
    logits, _ = arguments("cross_entropy", rows=len(target), width=101)
    check("cross_entropy", logits, target, reduction="none", softcap=3.0, z_loss=0.01)


@pytest.mark.slow
@pytest.mark.usefixtures("cuda_tiles")
@pytest.mark.parametrize("op", ROW_OPS)
def test_no_access_leaves_its_tensor_or_meets_another_programs(op):
    with xpu_core.activate(device="cpu", check="bounds,races,uninit") as runtime:
        build(op, 301, BF16, rows=11)
    assert runtime.report().kernels
    assert not runtime.report().notes


@pytest.mark.parametrize("tiling", [_NORM_FORWARD, _SOFTMAX_FORWARD, _SOFTMAX_BACKWARD])
def test_less_than_a_third_of_a_whole_row_is_padding(tiling):
    budgets = cuda_budgets(0, tiling, 2, 8, False)
    for width in range(72, 53248, 8):
        tile = choose(budgets, width, 2)
        assert tile.whole_rows
        assert (tile.blocks - 1) * tile.columns < width <= tile.blocks * tile.columns
        assert width > 2 / 3 * tile.blocks * tile.columns
