"""The kernel that adds an adapter to a 4-bit weight while it dequantizes it."""

import pytest
import torch

import xpu_core
from ops.decoding import new, quantized
from ops.helpers import BF16, DEVICE, F16, F32, compare, randn
from ops.spills import assert_lean
from xpu_core._model.chips import KNOWN_TARGETS
from xpu_core_kernels._ops.linears.lora import Adapter
from xpu_core_kernels._ops.linears.lora_4bit import lora_linear_4bit
from xpu_core_kernels._ops.linears.lora_4bit.products import Group, Linear, copy_parameters
from xpu_core_kernels._ops.linears.weights import Weight4bit

on_the_cpu_device = pytest.mark.skipif(DEVICE != "cpu", reason="the targets are built for from the CPU device")


def check_layer(outputs, inputs, rank, dtype, **options):
    weight = Weight4bit.of(*quantized(outputs, inputs, dtype, **options))
    dense = weight.dequantized(dtype)
    compare(
        lambda x, down, up: lora_linear_4bit(x, Linear(weight, None, [Adapter(down, up, 0.5, 0.0)], dtype)),
        lambda x, down, up: x @ dense.to(x).t() + x @ down.t() @ up.t() * 0.5,
        [
            randn(37, inputs, dtype=dtype),
            randn(rank, inputs, dtype=dtype, scale=inputs**-0.5),
            randn(outputs, rank, dtype=dtype),
        ],
    )


def merged(weight, down, up):
    group = Group([Linear(weight, None, [Adapter(down, up, 1.0, 0.0)], down.dtype)], down)
    return group._matrix(group._members[0], copy_parameters(group.parameters, down, down.dtype))


def test_sizes_that_fill_no_tile():
    check_layer(41, 96, 20, BF16)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inputs", "rank", "dtype"), [(160, 1, F16), (101, 8, BF16), (64, 130, BF16), (64, 8, F32)], ids=str
)
def test_other_sizes_and_dtypes(inputs, rank, dtype):
    check_layer(41, inputs, rank, dtype, kind="fp4", nested=False)


@pytest.mark.parametrize("dtype", [BF16, pytest.param(F16, marks=pytest.mark.slow)], ids=str)
def test_an_update_far_below_a_unit_of_rounding_is_not_lost(dtype):
    weight = Weight4bit.of(*quantized(512, 96, dtype))
    dense, down, up = (
        weight.dequantized(dtype).double(),
        new(20, 96, dtype=dtype) * 0 + 1,
        new(512, 20, dtype=dtype) * 0,
    )
    up[:, 0] = dense.abs().median(1).values * torch.finfo(dtype).eps / 16
    moved = merged(weight, down, up).double() - dense
    assert moved.mean().item() == pytest.approx(up.double().sum(1).mean().item(), rel=0.1)
    up[3, 0] = torch.nan
    assert merged(weight, down, up).isnan().all(1).nonzero().tolist() == [[3]]


@pytest.mark.slow
@on_the_cpu_device
@pytest.mark.parametrize("target", KNOWN_TARGETS)
def test_nothing_spills(target):
    with xpu_core.activate(device="cpu", target=target, build_only=True) as runtime:
        for inputs, rank, dtype in ((4096, 16, BF16), (2080, 100, F16)):
            adapter = Adapter(randn(rank, inputs), randn(48, rank), 2.0, 0.0)
            layer = Linear(Weight4bit.of(*quantized(48, inputs, dtype)), None, [adapter], dtype)
            lora_linear_4bit(randn(3, inputs, dtype=dtype), layer).sum().backward()
    assert_lean(runtime.report().kernels)


@pytest.mark.slow
@on_the_cpu_device
@pytest.mark.parametrize("target", ["bmg", "pvc", "lnl"])
def test_under_all_checks(target):
    with xpu_core.activate(device="cpu", target=target, check="all") as runtime:
        check_layer(41, 160, 20, BF16)
        assert {kernel.name for kernel in runtime.report().kernels} == {"merge_4bit"}
