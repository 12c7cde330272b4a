"""Every op, as it is built for each kind of Intel GPU, is right and passes all checks."""

import pytest
import torch

from ops import decoding
from ops.helpers import BF16, DEVICE, F32, OPS, arguments, check, compare, randn
from ops.mixtures import mixture, transposed
from support.stand_ins import without_native_builds
from xpu_core_kernels import attention, linear_4bit, moe, rope
from xpu_core_kernels._lib.public import FORMULAS
from xpu_core_kernels._ops.attention.append import append_formula, append_to_cache
from xpu_core_kernels._ops.linears.few_rows import (
    Weight4bit,
    project,
    project_formula,
    project_gated,
    project_gated_formula,
)

pytestmark = [pytest.mark.slow, pytest.mark.skipif(DEVICE != "cpu", reason="checks run on the CPU device")]


@pytest.fixture(autouse=True, params=["bmg", "pvc", "lnl", "dg2"])
def _checked(request):
    with without_native_builds(request.param, check="all") as runtime:
        yield
        report = runtime.report()
    assert report.kernels
    assert not report.check_findings
    assert not [note for note in report.notes if "check" in note]


@pytest.mark.parametrize("op", OPS)
def test_ops_of_training(op):
    check(op, *arguments(op, rows=5, width=200, dtype=BF16))


@pytest.mark.parametrize(("size", "rotated", "in_place"), [(59, 59, False), (66, 20, False), (96, 24, True)])
def test_rope_of_unaligned_heads_and_in_place(size, rotated, in_place):
    heads = [randn(2, 3, count, size, dtype=BF16).transpose(1, 2) for count in (16, 8)]
    tables = [randn(1, 3, rotated, dtype=BF16, grad=False) for _ in range(2)]

    def rotate(q, k, cos, sin):
        return rope(q.clone(), k.clone(), cos, sin, in_place=in_place)

    compare(rotate, FORMULAS["rope"], heads + tables)


def test_layer_norm_at_an_odd_width():
    check("layer_norm", *arguments("layer_norm", rows=11, width=203, dtype=BF16))


@pytest.mark.parametrize(
    ("hidden", "inner", "dtype"), [(96, 64, BF16), (48, 16, BF16), (100, 41, BF16), (16, 16, F32)], ids=str
)
def test_moe_with_empty_experts(hidden, inner, dtype):
    args = mixture(70, hidden, inner, count=5, dtype=dtype)
    args[3] = torch.tensor([1, 1, 1, 3])[torch.randint(4, (70, 2))]
    args[3][0, 0] = 2
    check("moe", *args)
    if hidden == 96:
        check("moe", args[0], *map(transposed, args[1:3]), *args[3:])


def test_moe_for_a_few_tokens():
    decoding.compare(moe, FORMULAS["moe"], *(each.detach() for each in mixture(3, 96, 64, dtype=BF16)))


@pytest.mark.parametrize("kind", ["dense", "nf4"])
@pytest.mark.parametrize("rows", [1, 5])
def test_products_of_a_few_rows(rows, kind):
    x, layers = (
        decoding.new(rows, 192),
        (decoding.projection(37, 192, kind=kind, rank=4), decoding.projection(37, 192, kind=kind)),
    )
    decoding.compare(project, project_formula, x, layers, norm=decoding.norm(192))
    decoding.compare(project_gated, project_gated_formula, x, *layers)


def test_attention():
    decoding.compare(attention, FORMULAS["attention"], *decoding.cache(3), decoding.at(0, 69, 100), window=33)


def test_appending_to_a_cache():
    def on_copies(append):
        def call(q, k, keys, values, position, **options):
            keys, values = keys.clone(), values.clone()
            return append(q, k, k, keys, values, position, **options), keys, values

        return call

    (q, keys, values), k, angles = decoding.cache(3), decoding.new(3, 2, 1, 32), decoding.new(3, 1, 32)
    options = {"cos": angles.cos(), "sin": angles.sin(), "q_norm": decoding.norm(32)}
    decoding.compare(
        on_copies(append_to_cache), on_copies(append_formula), q, k, keys, values, decoding.at(0, 69, 75), **options
    )


@pytest.mark.parametrize("rows", [1, 33])
def test_linear_4bit_with_its_gradient(rows):
    packed, state = decoding.quantized(37, 192)
    weight = Weight4bit.of(packed, state).dequantized(F32)
    compare(lambda x: linear_4bit(x, packed, state), lambda x: x @ weight.to(x).t(), [randn(rows, 192, dtype=BF16)])
