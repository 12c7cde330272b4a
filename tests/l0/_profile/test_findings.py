"""Each finding names the right line, and goes once its advice is followed."""

import re

import pytest
import torch

from support import slow_kernels as kernels
from support.slow_kernels import FLOAT, HALF, location, profile


def found(*arguments, **options):
    return [(finding.kind, finding.location) for finding in profile(*arguments, **options).findings]


def only(*arguments, **options):
    (finding,) = profile(*arguments, **options).findings
    return finding


def test_a_spill_goes_with_more_warps():
    finding = only(kernels.accumulate, FLOAT, FLOAT, 7, 16384)
    assert (finding.kind, finding.location, finding.in_loop) == ("spill", location("accumulate"), True)
    assert "add warps" in finding.advice
    assert found(kernels.accumulate, FLOAT, FLOAT, 7, 16384, num_warps=32) == []


def test_a_spill_in_a_loop_ranks_first():
    first, *others = profile(kernels.accumulate, HALF[1:], FLOAT, 7, 4096, grf_mode="128").findings
    assert (first.kind, [other.kind for other in others]) == ("spill", ["narrow_access"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((HALF[1:], HALF, 1024, 1024, 1), "unaligned, as x is not"),
        ((HALF, HALF, 1027, 1024, 1), "unaligned, as stride is not"),
        ((HALF, HALF, 1024, 1021, 1), "the mask's bound, width,"),
        ((HALF, HALF, 1024, 1024, 3), "a stride apart"),
    ],
    ids=["pointer", "row stride", "mask", "step"],
)
def test_a_narrow_load_has_its_cause(arguments, cause):
    finding = only(kernels.rows, *arguments, 1024)
    assert (finding.kind, finding.location) == ("narrow_access", location("row load"))
    assert re.match("loads move [24] bytes a lane", finding.message)
    assert cause in finding.message


@pytest.mark.parametrize("target", ["bmg", "pvc", "dg2"])
def test_aligned_rows_have_no_finding(target):
    assert found(kernels.rows, HALF, HALF, 1024, 1024, 1, 1024, target=target) == []


def test_a_block_that_is_too_small_for_its_warps_is_narrow():
    assert "fewer warps" in only(kernels.rows, HALF, FLOAT, 1024, 1024, 1, 256, num_warps=8).advice
    assert found(kernels.rows, HALF, FLOAT, 1024, 1024, 1, 256, num_warps=1) == []


def test_a_gather_is_told_from_a_stride():
    finding = only(kernels.gather, FLOAT, torch.zeros(64, dtype=torch.int32), FLOAT)
    assert (finding.location, "come from memory" in finding.message) == (location("gather"), True)


BYTES = torch.zeros(64, dtype=torch.int8)


@pytest.mark.parametrize(
    ("how", "cause", "advice", "followed"),
    [
        ("groups of n", "share an address", "Make n a multiple of 16", (48, "groups of n")),
        ("clamped", "not in order", "a mask in place of any clamp", None),
        ("transposed", "a stride apart", "2D block", None),
    ],
)
def test_an_index_that_is_no_stride_is_not_called_one(how, cause, advice, followed):
    finding = only(kernels.indexed, HALF, BYTES, 25, how, num_warps=2)
    assert (finding.location, cause in finding.message, advice in finding.advice) == (location("indexed"), True, True)
    assert not followed or found(kernels.indexed, HALF, BYTES, *followed, num_warps=2) == []


@pytest.mark.parametrize(("how", "warps"), [("groups", 2), ("groups", 8), ("pairs", 2)])
def test_a_scale_for_each_group_is_no_fault(how, warps):
    assert found(kernels.indexed, FLOAT, BYTES, 48, how, num_warps=warps) == []


@pytest.mark.parametrize("target", ["bmg", "pvc"])
def test_a_dot_of_floats_misses_the_matrix_engine_until_it_may_round(target):
    findings = profile(kernels.product, FLOAT, FLOAT, FLOAT, 64, "ieee", target=target).findings
    (finding,) = (finding for finding in findings if finding.kind == "no_dpas")
    assert finding.location == location("dot")
    assert "bfloat16" in finding.advice
    assert 'input_precision="tf32"' in finding.advice
    assert found(kernels.product, FLOAT, FLOAT, FLOAT, 64, "tf32", target=target) == []
    assert found(kernels.product, HALF, HALF, FLOAT, 64, "ieee", target=target) == []


def test_a_chip_with_no_matrix_engine_misses_none():
    kinds = dict(found(kernels.product, FLOAT, FLOAT, FLOAT, 64, "ieee", target="mtl"))
    assert not {"no_dpas", "no_block_io"} & kinds.keys()


def test_a_dot_of_halves_is_never_told_to_use_halves():
    each = profile(kernels.product, HALF, HALF, FLOAT, 64, "ieee", target="dg2")
    messages = [finding.message for finding in each.findings if finding.kind == "no_dpas"]
    assert messages == ["this dot of bf16 does not use the matrix engine"] * ("dpas" not in each.counts)


def test_gathered_tiles_go_with_block_loads():
    findings = profile(kernels.product_of_pointers, HALF, HALF, FLOAT, 64, 32).findings
    gathered = [finding for finding in findings if finding.kind == "no_block_io"]
    assert {finding.location for finding in gathered} == {location("left tile"), location("right tile")}
    assert re.search("tl.make_tensor_descriptor.*tl.make_block_ptr", gathered[0].advice)
    assert found(kernels.product, HALF, HALF, FLOAT, 64, "ieee") == []


def test_a_tile_that_is_loaded_as_a_block_and_still_gathered_has_its_cause():
    findings = {each.kind: each for each in profile(kernels.product, HALF, HALF, FLOAT, 67, "ieee").findings}
    assert findings["no_block_io"].location == location("block load")
    assert "multiple of 16" in findings["no_block_io"].advice
    assert "as depth is not" in findings["narrow_access"].message


@pytest.mark.parametrize(
    ("kernel", "mark", "advice"),
    [(kernels.transpose_sum, "transpose", "after it"), (kernels.column_sums, "column sum", "reduce once after it")],
    ids=["transpose", "reduction"],
)
def test_a_trip_through_local_memory_goes_when_it_leaves_the_loop(kernel, mark, advice):
    finding = only(kernel, FLOAT, FLOAT, 7, True)
    assert found(kernel, FLOAT, FLOAT, 7, False) == []
    if (mark, finding.kind) == ("transpose", "narrow_access") and kernels.HAS_DESCRIPTORS:
        pytest.skip("this Triton loads in the transposed layout, and makes no trip")
    assert (finding.kind, finding.location) == ("layout_conversion", location(mark))
    assert advice in finding.advice
