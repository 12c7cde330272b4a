"""What Intel's compiler makes of the kernels of `moe`, and whether the tiles for Intel's GPUs give right results."""

import pytest
import torch

import xpu_core
from ops.helpers import BF16, DEVICE, F16, F32, check, results
from ops.mixtures import mixture, transposed
from xpu_core._model.chips import KNOWN_TARGETS
from xpu_core_kernels import moe

MATMULS = {"moe_matmul", "moe_weight_gradient"}
slow = pytest.mark.slow


def build(tokens, hidden, inner, dtype, activation="silu", **sizes):
    args = mixture(tokens, hidden, inner, dtype=dtype, **{"count": 1} | sizes)
    results(moe, [each.detach().cpu().requires_grad_(each.requires_grad) for each in args], {"activation": activation})


def assert_lean(kernels):
    """Only the matmuls may take the large register file."""
    limits = [(kernel, 256 if kernel.name in MATMULS else 128) for kernel in kernels]
    assert [(k.name, k.grf, k.spill_bytes) for k, limit in limits if k.spill_bytes or k.grf > limit] == []
    assert {kernel.name for kernel in kernels} > MATMULS


@pytest.mark.parametrize(
    ("target", "dtype"),
    [("bmg", BF16), *(pytest.param(*case, marks=slow) for case in [("bmg", F16), ("pvc", BF16), ("pvc", F16)])],
    ids=str,
)
def test_the_matmuls_use_dpas_and_2d_block_loads_and_no_count_causes_a_build(target, dtype):
    with xpu_core.activate(device="cpu", target=target, build_only=True, profile=True) as runtime:
        build(7, 2048, 768, dtype)
        kernels = runtime.report().kernels
        for tokens, count, k in [(1, 1, 1), (8, 2, 2), (16, 1, 3), (1000, 3, 1)]:
            build(tokens, 2048, 768, dtype, count=count, k=k)
        assert len(runtime.report().kernels) == len(kernels)
    assert_lean(kernels)
    profiles = [kernel.profile for kernel in kernels if kernel.name in MATMULS]
    assert len(profiles) == 3
    for profile in profiles:
        assert profile.counts.keys() >= {"dpas", "block_load", "block_store"}
        assert profile.findings == ()


@slow
@pytest.mark.parametrize("target", KNOWN_TARGETS)
def test_no_kernel_spills(target):
    with xpu_core.activate(device="cpu", target=target, build_only=True) as runtime:
        build(2, 4096, 2048, BF16, "gelu")
        build(2, 2048, 2048, F32, "gelu_tanh")
        build(2, 1001, 1041, F16)
        build(2, 1001, 1041, F32, "gelu")
        assert_lean(runtime.report().kernels)


@slow
@pytest.mark.parametrize(
    ("target", "hidden", "inner", "dtype"),
    [("pvc", 288, 160, BF16), ("pvc", 100, 41, BF16), ("pvc", 96, 64, F32), ("dg2", 96, 64, F16)],
    ids=str,
)
def test_the_tiles_for_an_intel_gpu_give_right_results_within_bounds(target, hidden, inner, dtype):
    args = mixture(200, hidden, inner, count=5, dtype=dtype)
    args[3] = torch.tensor([0, 0, 0, 0, 2, 4, 5], device=DEVICE)[torch.randint(7, (200, 2))]
    with xpu_core.activate(**({"target": target, "check": "bounds"} if DEVICE == "cpu" else {})):
        check("moe", *args)
        check("moe", args[0], *map(transposed, args[1:3]), *args[3:])
        args[3][:3, 0] = torch.tensor([-1, 6, 2**40])
        assert results(moe, args)[0].isnan().any(1).nonzero().flatten().tolist() == [0, 1, 2]
