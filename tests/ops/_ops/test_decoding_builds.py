"""What Intel's compiler makes of the kernels of a decoding step, and whether its tiles give right results."""

import pytest
import torch

import xpu_core
from ops.decoding import at, cache, compare, new, norm, projection, quantized
from ops.helpers import BF16, DEVICE, F16, F32, check, randn
from ops.mixtures import mixture
from ops.spills import assert_lean
from xpu_core._model.chips import KNOWN_TARGETS
from xpu_core_kernels import attention, linear_4bit, moe
from xpu_core_kernels._lib.public import FORMULAS
from xpu_core_kernels._ops.attention.append import append_to_cache
from xpu_core_kernels._ops.linears.few_rows import project, project_formula, project_gated, project_gated_formula

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="the targets are built for from the CPU device")
slow = pytest.mark.slow


def products(rows, inputs, dtype, kind, run):
    """A layer's three kinds of launch, with all that can be fused into them."""
    x, weight = new(rows, inputs, dtype=dtype), norm(inputs, dtype)
    layers = [projection(40, inputs, dtype, kind, bias=True, rank=20) for _ in range(3)]
    run(project, project_formula, x, layers, norm=weight)
    run(project, project_formula, x, layers[:1], residual=new(rows, 40, dtype=dtype))
    run(project_gated, project_gated_formula, x, *layers[:2], "gelu_tanh", norm=weight)


def attend(size, dtype, run):
    q, keys, values = cache(2, 6, 2, 200, size, dtype=dtype)
    options = {"mask": torch.rand(2, 200) < 0.8, "sinks": new(6, dtype=dtype), "softcap": 3.0, "window": 150}
    run(attention, FORMULAS["attention"], q, keys, values, at(20, 290), **options)


def append(size, dtype):
    (q, keys, values), table, weight = cache(size=size, dtype=dtype), new(1, 1, size, dtype=dtype), norm(size, dtype)
    k = new(2, 2, 1, size, dtype=dtype)
    append_to_cache(q, k, k, keys, values, at(3), cos=table, sin=table, q_norm=weight, k_norm=weight)


def only_build(ours, formula, *args, **options):
    ours(*args, **options)


def test_nothing_spills_and_no_batch_or_capacity_causes_a_build():
    def step(batch, capacity):
        project(new(batch, 4096), [layer])
        attention(*cache(batch, 8, 2, capacity, 128), at(*[5] * batch))

    layer = projection(40, 4096)
    with xpu_core.activate(device="cpu", target="bmg", build_only=True) as runtime:
        for batch in (1, 2):
            step(batch, 300)
        kernels = runtime.report().kernels
        for batch, capacity in ((1, 1), (3, 64), (16, 1024)):
            step(batch, capacity)
        assert len(runtime.report().kernels) == len(kernels) == 4
    assert_lean(kernels)


@slow
@pytest.mark.parametrize("target", KNOWN_TARGETS)
@pytest.mark.parametrize(
    ("rows", "inputs", "dtype", "kind"),
    [
        *((rows, 2560, BF16, kind) for rows in (1, 16, 32) for kind in ("dense", "nf4")),
        (1, 4096, F16, "nf4"),
        (1, 4096, F32, "nf4"),
        (1, 4096, F32, "dense"),
        (2, 1001, F16, "nf4"),
        (2, 1001, F16, "dense"),
    ],
    ids=str,
)
def test_no_product_spills(target, rows, inputs, dtype, kind):
    with xpu_core.activate(device="cpu", target=target, build_only=True) as runtime:
        products(rows, inputs, dtype, kind, only_build)
    limit = 128 if rows == 1 else 256  # the matrix engine may take the large register file
    assert [(k.name, k.grf, k.spill_bytes) for k in runtime.report().kernels if k.spill_bytes or k.grf > limit] == []


@slow
@pytest.mark.parametrize("target", KNOWN_TARGETS)
def test_nor_does_any_other_kernel(target):
    with xpu_core.activate(device="cpu", target=target, build_only=True) as runtime:
        for size, dtype in ((64, F16), (128, BF16), (128, F32), (256, BF16), (512, BF16), (42, F16)):
            attend(size, dtype, only_build)
            append(size, dtype)
        for hidden, inner, dtype in ((2048, 768, BF16), (1024, 512, F32), (1001, 41, F16)):
            moe(*(each.detach() for each in mixture(1, hidden, inner, dtype=dtype)), activation="gelu")
            linear_4bit(new(33, hidden, dtype=dtype), *quantized(8, hidden, dtype))
    assert_lean(runtime.report().kernels)


@slow
@pytest.mark.parametrize("target", ["bmg", "lnl", "pvc", "dg2"])
def test_the_tiles_for_an_intel_gpu_give_right_results_within_bounds(target):
    with xpu_core.activate(device="cpu", target=target, check="bounds") as runtime:
        for rows in (1, 5, 19):
            for kind in ("dense", "nf4"):
                products(rows, 2560, BF16, kind, compare)
        products(2, 1001, F16, "nf4", compare)
        for size in (64, 128, 256):
            attend(size, BF16, compare)
        append(128, BF16)
        check("moe", *(each.detach() for each in mixture(2, 2048, 768, dtype=BF16)))
        check("linear_4bit", randn(33, 2048, dtype=BF16), *quantized(9, 2048))
    assert [kernel.name for kernel in runtime.report().kernels if kernel.spill_bytes] == []
