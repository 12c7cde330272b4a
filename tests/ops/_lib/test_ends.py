"""Rows that do not start or end on a multiple of 16 bytes."""

import pytest
import torch

import xpu_core
from ops.helpers import BF16, DEVICE, F32, HEADS, OPS, arguments, check, labels, randn
from ops.spills import build

ROW_OPS = [op for op in OPS if op not in ("rope", "geglu", *HEADS)]
every_row_op = pytest.mark.parametrize("op", ROW_OPS)


@every_row_op
@pytest.mark.parametrize("base", [96, 1000], ids=["whole", "cut"])
def test_every_length_of_the_ends(op, base):
    for width in range(base + 1, base + 8):
        check(op, *arguments(op, rows=19, width=width))


@pytest.mark.parametrize(
    "options", [{}, {"label_smoothing": 0.1, "softcap": 3.0, "z_loss": 0.01}], ids=["plain", "all"]
)
def test_a_label_in_every_column(options):
    target = torch.arange(8 * 101, device=DEVICE) // 8
    check("cross_entropy", randn(len(target), 101), target, reduction="none", **options)


def test_a_last_piece_that_holds_only_ends():
    target = labels(9, classes=16387)
    target[1:4] = torch.arange(16384, 16387)
    check("cross_entropy", randn(9, 16387), target, reduction="none")


@every_row_op
@pytest.mark.parametrize(("width", "stride"), [(1001, 1009), (1001, 1008), (1000, 1001)])
def test_the_gaps_between_rows_play_no_part(op, width, stride):
    args = arguments(op, rows=9, width=width)
    padded = torch.full((9, stride), torch.nan, device=DEVICE)
    check(op, padded[:, :width].copy_(args[0].detach()).requires_grad_(), *args[1:])


def test_a_wide_row_whose_first_block_is_far_from_its_mean():
    x, weight, bias = arguments("layer_norm", rows=3, width=40001, dtype=BF16)
    x = x.detach() + 100
    x[:, :256] += 1000
    check("layer_norm", x.requires_grad_(), weight, bias)


@pytest.mark.parametrize("op", ["fused_add_rms_norm", "layer_norm", "softmax", "cross_entropy", "swiglu"])
def test_no_access_leaves_its_tensor_or_meets_another_programs(op):
    with xpu_core.activate(device="cpu", check="bounds,races,uninit") as runtime:
        build(op, 1003, F32, rows=11)
    assert runtime.report().kernels
    assert not runtime.report().notes


@pytest.mark.parametrize("target", ["bmg", pytest.param("pvc", marks=pytest.mark.slow)])
@pytest.mark.parametrize("width", [4099, *(pytest.param(each, marks=pytest.mark.slow) for each in (601, 4096, 50257))])
def test_the_bulk_moves_16_bytes_a_lane_on_an_intel_gpu(target, width):
    with xpu_core.activate(device="cpu", target=target, build_only=True, profile=True) as runtime:
        for op in ("fused_add_rms_norm", "layer_norm", "softmax", "cross_entropy", "swiglu"):
            build(op, width, BF16)
    kernels = runtime.report().kernels
    assert [finding for kernel in kernels for finding in kernel.profile.findings] == []
    moving_rows = [kernel.profile for kernel in kernels if kernel.name.endswith(("forward", "backward"))]
    assert {(profile.load_width, profile.store_width) for profile in moving_rows} == {(16, 16)}
