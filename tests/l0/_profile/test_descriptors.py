"""Loads through descriptors, in IR as triton-xpu 3.7.2 prints it. The Tritons that PyPI has cannot make them."""

import pytest

from xpu_core_l0._profile.outline import outline

IR = """module {
  tt.func public @k(%a: !tt.ptr<f16> {tt.divisibility = 16 : i32}, %n: i32HINT) {
    %zero = arith.constant 0 : i32
    %one = arith.constant 1 : i64
    %sums = arith.constant dense<0.000000e+00> : tensor<16x16xf32>
    %stride = arith.extsi %n : i32 to i64
    %matrix = tt.make_tensor_descriptor %a, [%n, %n], [%stride, %one] : <f16>, <16x16xf16>
    %tile = tt.descriptor_load %matrix[%zero, %zero] : !tt.tensordesc<16x16xf16> -> tensor<16x16xf16>
    %square = tt.dot %tile, %tile, %sums : tensor<16x16xf16> * tensor<16x16xf16> -> tensor<16x16xf32>
    tt.return
  }
}
"""


@pytest.mark.parametrize(("hint", "obstacle"), [("", ("alignment", ("n",))), (" {tt.divisibility = 16 : i32}", None)])
def test_it_is_a_dots_tile_and_an_odd_stride_is_blamed(hint, obstacle):
    load, dot = outline(IR.replace("HINT", hint), ["a", "n"]).operations
    assert (dot.tiles, load.is_block, load.obstacle) == ([load, load], True, obstacle)
