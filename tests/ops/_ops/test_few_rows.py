"""The products for a few rows, from dense and from 4-bit weights."""

import bitsandbytes
import pytest
import torch
from bitsandbytes.functional import dequantize_4bit
from torch.nn import functional

from ops import helpers
from ops.decoding import compare, new, norm, projection, quantized
from ops.helpers import BF16, DEVICE, F16, F32, assert_identical, every_dtype, randn
from xpu_core_kernels import InputError, InputTypeError, UnsupportedError, linear_4bit
from xpu_core_kernels._ops.linears import tiles
from xpu_core_kernels._ops.linears.few_rows import (
    Projection,
    Weight4bit,
    project,
    project_formula,
    project_gated,
    project_gated_formula,
)

slow = pytest.mark.slow
one_and_many = pytest.mark.parametrize("rows", [1, 5])
both_kinds = pytest.mark.parametrize("kind", ["dense", "nf4"])


def check(x, *projections, **options):
    compare(project, project_formula, x, projections, **options)


@every_dtype
@one_and_many
def test_a_dense_product(dtype, rows):
    check(new(rows, 1, 328, dtype=dtype), projection(37, 328, dtype))


@pytest.mark.parametrize("rows", [0, 16, 17, 32, 70])
def test_any_number_of_rows(rows):
    check(new(rows, 328), projection(37, 328))


@one_and_many
@pytest.mark.parametrize("kind", ["dense", pytest.param("nf4", marks=slow)])
def test_projections_with_their_own_biases_and_adapters_share_a_norm(rows, kind):
    layers = [projection(40, 96, kind=kind, rank=20), projection(1, 96, kind=kind, bias=True)]
    layers += [projection(18, 96, kind=kind, bias=True, rank=1), projection(7, 96)]
    check(new(rows, 96, scale=30), *layers, norm=norm(96, offset=1.0, casting_mode="gemma"))


@one_and_many
def test_a_residual_of_any_dtype_is_added(rows):
    for dtype in (BF16, F32):
        check(new(rows, 328), projection(37, 328), residual=new(37, rows, dtype=dtype).t())


@one_and_many
@pytest.mark.parametrize(
    ("activation", "kinds"),
    [
        ("silu", ("dense", "dense")),
        pytest.param("gelu", ("nf4", "fp4"), marks=slow),
        pytest.param("gelu_tanh", ("nf4", "dense"), marks=slow),
    ],
)
def test_gate_and_up(rows, activation, kinds):
    gate, up = projection(37, 96, kind=kinds[0], bias=True), projection(37, 96, kind=kinds[1], rank=4)
    compare(project_gated, project_gated_formula, new(rows, 96), gate, up, activation, norm=norm(96))


@one_and_many
def test_odd_widths_and_any_strides(rows):
    x = new(rows, 82)[:, ::2]
    check(x, Projection(new(41, 19).t()))
    check(x, Projection(new(19, 50)[:, 3:44]))


def test_no_inputs_leave_the_bias():
    check(new(1, 0), projection(5, 0, bias=True))


def test_autocast_gives_the_formulas_dtype():
    x, layer, weight = new(5, 328, dtype=F32), projection(37, 328, F32), norm(328, F32)
    with torch.autocast(DEVICE, BF16):
        ours, theirs = project(x, [layer], norm=weight), project_formula(x, [layer], norm=weight)
    helpers.assert_accurate(*ours, *theirs, *project_formula(x, [layer], norm=weight))


@pytest.mark.parametrize(("kind", "nested"), [("nf4", True), ("nf4", False), ("fp4", True)])
@pytest.mark.parametrize("inputs", [96, pytest.param(41, marks=slow)])
def test_the_formula_dequantizes_as_bitsandbytes_does(kind, nested, inputs):
    packed, state = quantized(500, inputs, F32, kind, nested)
    torch.testing.assert_close(Weight4bit.of(packed, state).dequantized(F32), dequantize_4bit(packed, state))


def check_4bit(x, packed, state, bias):
    def formula(x, bias):
        return functional.linear(x, exact.to(x), bias)

    exact = Weight4bit.of(packed, state).dequantized(F32)
    helpers.compare(lambda x, bias: linear_4bit(x, packed, state, bias), formula, [x, bias])


@pytest.mark.parametrize("rows", [1, 5, 33])
@pytest.mark.parametrize(
    ("inputs", "dtype", "options"),
    [
        (288, BF16, {}),
        (41, F16, {"kind": "fp4", "nested": False}),
        pytest.param(1056, F32, {"blocksize": 128}, marks=slow),
        pytest.param(1056, F16, {"kind": "fp4", "nested": False, "blocksize": 4096}, marks=slow),
    ],
    ids=str,
)
def test_a_4bit_product_and_its_gradients(rows, inputs, dtype, options):
    check_4bit(randn(rows, inputs, dtype=dtype), *quantized(70, inputs, dtype, **options), randn(70, dtype=dtype))


def test_a_layer_of_bitsandbytes_is_read_where_it_lies():
    layer = bitsandbytes.nn.Linear4bit(288, 70, quant_type="nf4", quant_storage=BF16).to(DEVICE, BF16)
    weight = layer.weight
    assert Weight4bit.of(weight, weight.quant_state).packed.data_ptr() == weight.data_ptr()
    check_4bit(randn(1, 288, dtype=BF16), weight, weight.quant_state, layer.bias)


def test_both_compile_to_one_graph_for_all_row_counts():
    def step(x):
        return project(x, [layer])[0], linear_4bit(x, packed, state)

    torch.compiler.reset()
    layer, (packed, state) = projection(70, 288), quantized(70, 288)
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for x in (new(5, 288), new(33, 288)):
            assert_identical(compiled(x), step(x))


def test_wrong_arguments_are_refused_before_any_launch():
    x, layer, (packed, state) = new(1, 64), projection(8, 64, rank=2), quantized(8, 64)
    for error, message, call in [
        (InputError, "outputs, 64", lambda: project(x, [projection(8, 32)])),
        (InputTypeError, "autocast", lambda: project(x, [projection(8, 64, F16)])),
        (InputError, "no dropout", lambda: project(x, [layer._replace(adapter=layer.adapter._replace(dropout=0.1))])),
        (InputError, "one projection", lambda: project(x, [layer, layer], residual=new(1, 8))),
        (InputError, "two alike", lambda: project_gated(x, layer, projection(9, 64))),
        (UnsupportedError, "no_grad", lambda: project(randn(1, 64, dtype=BF16), [layer])),
        (InputError, "whole weight", lambda: linear_4bit(x, packed[:-1], state)),
        (InputError, "64", lambda: linear_4bit(x[:, :32], packed, state)),
        (InputTypeError, "QuantState", lambda: linear_4bit(x, packed, None)),
    ]:
        with pytest.raises(error, match=message):
            call()


@slow
@both_kinds
@pytest.mark.parametrize("rows", [1, 16, 32])
@pytest.mark.parametrize(("outputs", "inputs"), [(1024, 1024), (3072, 2560), (520, 8192)])
def test_model_widths(kind, rows, outputs, inputs):
    x, layers = new(rows, inputs), [projection(outputs, inputs, kind=kind, rank=16) for _ in range(2)]
    check(x, *layers, norm=norm(inputs))
    compare(project_gated, project_gated_formula, x, *layers)


@slow
def test_the_split_products_that_cuda_takes_give_the_same(monkeypatch):
    monkeypatch.setattr(tiles, "plan_for", lambda x, problem: tiles.Plan(16, 16, 256, 2, splits=2))
    check(new(5, 352), projection(37, 352, kind="nf4"))
