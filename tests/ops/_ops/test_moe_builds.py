"""What Intel's compiler makes of the kernels of `moe`, and whether the tiles for Intel's GPUs give right results."""

import functools
import re

import pytest
import torch

import xpu_core
from ops.helpers import BF16, DEVICE, F16, F32, check, results
from ops.mixtures import mixture, transposed
from support.stand_ins import StandInCompiler
from xpu_core._model.chips import KNOWN_TARGETS
from xpu_core_kernels import moe
from xpu_core_kernels._ops.experts.moe.matmul import kernels as matmuls
from xpu_core_kernels._ops.experts.moe.matmul import tiles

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


class Programs:
    """Keeps what Triton's passes have made of the matmuls."""

    def __init__(self, monkeypatch):
        self.kernels = []
        for function in (matmuls.moe_matmul, matmuls.moe_weight_gradient):
            monkeypatch.setattr(function, "run", functools.partial(self._run, function))

    def _run(self, function, *args, **kwargs):
        self.kernels.append(type(function).run(function, *args, **kwargs))
        return self.kernels[-1]


def test_the_weight_gradient_prefetches_only_for_an_expert_with_tokens(monkeypatch):
    programs = Programs(monkeypatch)
    with xpu_core.activate(device="cpu", target="bmg", build_only=True):
        build(7, 2048, 768, BF16)
    text = next(kernel for kernel in programs.kernels if kernel.name == "moe_weight_gradient").asm["ttgir"]
    guarded = re.search(r"(%\w+) = arith.cmpi sgt, %\w+, %c0_i32.*\n( +)\S+ = scf.if \1 .*\n((?:\2 .*\n)+)", text)
    assert guarded[3].count("prefetch ") == text.count("prefetch ") > 0


@pytest.mark.parametrize(("stages", "ahead"), [(1, 0), pytest.param(3, 2, marks=slow)])
def test_a_plans_stages_reach_intels_pipeliner(monkeypatch, stages, ahead):
    programs, (best, *_) = Programs(monkeypatch), tiles.on_intel(KNOWN_TARGETS["bmg"], 2)
    monkeypatch.setattr(tiles, "on_intel", lambda target, item_bytes: [best._replace(stages=stages)])
    with xpu_core.activate(device="cpu", target="bmg", build_only=True), torch.no_grad():
        moe(*(each.cpu() for each in mixture(7, 256, 128, dtype=BF16)))
    before_the_loop = programs.kernels[0].asm["ttgir"].partition("scf.for")[0]
    assert before_the_loop.count("prefetch ") == 2 * ahead


def test_a_plan_that_does_not_build_gives_way_once_to_the_next(monkeypatch):
    too_many_warps = tiles.Plan(16, 16, 16, 1024)
    monkeypatch.setattr(tiles, "on_intel", lambda target, item_bytes: [too_many_warps, tiles.Plan(16, 16, 16, 1)])
    args = [each.detach().cpu().requires_grad_(each.requires_grad) for each in mixture()]
    with (
        xpu_core.activate(device="cpu"),
        pytest.warns(RuntimeWarning, match="takes slower tiles.*num_warps=1024") as said,
    ):
        found = [results(moe, args) for _ in range(2)]
    assert sorted(str(each.message).split()[0] for each in said) == ["moe_matmul", "moe_matmul", "moe_weight_gradient"]
    monkeypatch.undo()
    with xpu_core.activate(device="cpu"):
        torch.testing.assert_close(found, [results(moe, args)] * 2, rtol=0, atol=0)


def test_where_no_plan_builds_the_error_is_raised():
    def refuse_products(program, mode):
        return xpu_core.BuildError("no products today") if program.name == "moe_matmul" else 0

    with (
        xpu_core.activate(device="cpu", target="dg2", build_only=True, plugins=[StandInCompiler(refuse_products)]),
        pytest.raises(xpu_core.BuildError, match="no products today"),
    ):
        build(2, 64, 32, F32)
