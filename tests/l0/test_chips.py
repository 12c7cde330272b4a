"""Each current GPU, as Intel's current compiler and driver describe it."""

import re

import pytest
import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource

import xpu_core
from l0.harness import kernels
from xpu_core._model.chips import KNOWN_TARGETS

NORM = {"x": "*fp32", "weight": "*fp32", "out": "*fp32", "stride": "i32", "n": "i32", "eps": "fp32"}


def norm(width):
    return ASTSource(kernels.norm, NORM | {"BLOCK": "constexpr"}, {"BLOCK": width})


def decide(target, width, policy, **options):
    """The record, and the build that stock Triton's flags give."""
    with xpu_core.activate(device="cpu", target=target, policy=policy, build_only=True) as runtime:
        runtime.compile(norm(width), options)
        return runtime.report().kernels[0], runtime.builder(norm(width), options)("default")


def test_the_ten_chips_are_known():
    assert set(KNOWN_TARGETS) == {"pvc", "dg2", "mtl", "arl-h", "lnl", "bmg", "ptl", "wcl", "nvl-s", "cri"}


@pytest.mark.parametrize("name", KNOWN_TARGETS)
def test_the_table_agrees_with_the_compiler_and_the_driver(name):
    with xpu_core.activate(device="cpu", target=name) as runtime:
        told, listed = vars(runtime.target), vars(xpu_core.describe_target(name))
    assert told["compiler"].startswith("level-zero-simulated")
    assert told["features"] - {"atomics_16"} == listed["features"]
    assert {key for key in told if told[key] != listed[key]} - {"features"} == {
        "compiler",
        "compiler_version",
        "driver_version",
    }


def test_a_name_that_only_the_compiler_knows_loses_nothing():
    with xpu_core.activate(device="cpu", target="nvl-p") as runtime:
        target = runtime.target
    assert target.features >= {"dpas", "block_io", "bf16"}
    assert (target.variable_registers, target.grf_modes) == (True, ("128", "256", "512"))
    assert target.max_warps("512", 32) == 16


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("Arc B580", "bmg"),
        ("Intel(R) Arc(TM) Pro B60 Graphics", "bmg"),
        ("b570", "bmg"),
        ("Battlemage", "bmg"),
        ("Max 1100", "pvc"),
        ("Intel Data Center GPU Max 1550", "pvc"),
        ("Arc A770", "dg2"),
        ("Flex 170", "dg2"),
        ("Lunar Lake", "lnl"),
        ("Arc 140V", "lnl"),
        ("Core Ultra 7 258V", "lnl"),
        ("Core Ultra 7 155H", "mtl"),
        ("Core Ultra 9 285H", "arl-h"),
        ("Core Ultra 9 285K", "mtl"),
        ("arl_h", "arl-h"),
        ("Arc B390", "ptl"),
        ("Panther-Lake", "ptl"),
        ("Wildcat Lake", "wcl"),
        ("Nova Lake S", "nvl-s"),
        ("Crescent Island", "cri"),
        ("bmg-g31", "bmg-g31"),
    ],
)
def test_the_name_on_the_box_means_its_family(name, family):
    assert xpu_core.Config(target=name).target == xpu_core.describe_target(name).name == family


def test_a_misspelt_product_is_an_unknown_target():
    with pytest.raises(xpu_core.ConfigError, match="Unknown target arc-z999"):
        xpu_core.activate(device="cpu", target="Arc Z999")


@pytest.mark.parametrize("policy", ["spill", "fit"])
def test_a_small_kernel_gets_few_registers_and_every_thread(policy):
    record, _ = decide("ptl", 128, policy)
    assert (record.grf < 128, record.occupancy, len(record.trials)) == (True, 1, 1)


def test_a_large_kernel_gets_no_less_occupancy_than_stock_and_more_with_fit():
    record, stock = decide("ptl", 4096, "spill")
    assert 128 < stock.registers == record.grf
    assert (record.spill_bytes, record.occupancy) == (0, stock.occupancy)
    fitted, _ = decide("ptl", 4096, "fit")
    assert fitted.spill_bytes == 0
    assert fitted.occupancy >= 0.8 > stock.occupancy


def test_the_compilers_choice_is_not_taken_where_it_could_not_launch():
    """With 64 warps it picks 160 registers, which hold 48."""
    assert decide("ptl", 32768, "spill", num_warps=64, warp_size=16)[0].grf == 128


def test_512_registers_are_taken_where_256_spill():
    record, stock = decide("cri", 8192, "spill")
    assert stock.spill_bytes > 0
    assert (record.grf, record.spill_bytes) == (512, 0)


@triton.jit
def has_constants(x):
    tl.device_print("a string", tl.load(x))


@pytest.mark.parametrize("name", ["bmg", "cri", "nvl-p"])
def test_a_kernel_with_constants_builds(name):
    """The simulated driver aborts on loading one for cri."""
    with xpu_core.activate(device="cpu", target=name) as runtime:
        assert runtime.builder(ASTSource(has_constants, {"x": "*fp32"}))("128").registers == 128


@pytest.mark.parametrize(("name", "builder"), [("dg2", "auto"), ("mtl", "auto"), ("arl-h", "auto"), ("dg2", "ocloc")])
def test_kernels_reach_tensors_by_64_bit_addresses(name, builder):
    x = torch.ones(64)
    with xpu_core.activate(device="cpu", target=name, build_only=True, l0={"builder": builder}):
        binary = kernels.add[(1,)](x, x, x, 64, 64).asm["zebin"]
    assert set(re.findall(rb"addrmode: *(\w+)", binary)) == {b"stateless"}
