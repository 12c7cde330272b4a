"""Surfaces that only their arguments show to be forbidden. Those that constants show are built without 2D blocks."""

import pytest
import torch
import triton
import triton.language as tl

from support.kernels import line_of
from support.stand_ins import without_native_builds
from xpu_core import CheckError

pytestmark = pytest.mark.filterwarnings("ignore:tl.make_block_ptr is deprecated")
FLAT = torch.arange(8192.0).remainder(251).half()


@pytest.fixture(autouse=True)
def runtime():
    with without_native_builds("bmg", check="block_io") as runtime:
        yield runtime


@triton.jit
def copy_tiles(x, out, turns, height, width, pitch, out_width):
    at = tl.arange(0, 32)
    tile = tl.make_block_ptr(x, [height, width], [pitch, 1], [0, 0], [32, 32], [1, 0])
    total = tl.zeros((32, 32), tl.float32)
    for _ in range(turns):
        loaded = tl.load(tile, boundary_check=(0, 1), padding_option="zero")  # the load
        total += tl.dot(loaded, (at[:, None] == at[None, :]).to(tl.float16))
        tile = tl.advance(tile, (32, 0))
    place = tl.make_block_ptr(out, [32, out_width], [64, 1], [0, 0], [32, 32], [1, 0])
    tl.store(place, total.to(tl.float16), boundary_check=(0, 1))  # the store


def copy(x=FLAT, turns=2, height=32, width=32, pitch=64, out_width=32):
    out = torch.zeros(32, 64, dtype=torch.half)
    copy_tiles[(1,)](x, out, turns, height, width, pitch, out_width)
    return out[:, :32]


@pytest.mark.parametrize("skip", [0, 8])
def test_an_allowed_surface_passes(skip):
    assert torch.equal(copy(FLAT[skip:]), FLAT.as_strided((32, 32), (64, 1), skip))


@pytest.mark.parametrize(
    ("surface", "rule"),
    [
        ({"height": 0}, "height must be from 1 to 2^24 rows, and is 0. Skip"),
        ({"width": 16}, "width must be from 64 to 2^24 bytes, and is 32"),
        ({"pitch": 0}, "pitch must be from 64 to 2^24 bytes, and is 0"),
        ({"pitch": 1 << 24}, "pitch must be from 64 to 2^24 bytes, and is 33554432"),
        ({"width": 128}, "at least its width of 256 bytes, and is 128"),
        ({"x": FLAT[8:], "pitch": 32}, "at least its width of 80 bytes, and is 64. The width counts from"),
    ],
    ids=["height", "width", "no pitch", "large pitch", "overlapping rows", "base"],
)
def test_a_forbidden_load_is_named_with_its_line_and_rule(surface, rule):
    with pytest.raises(CheckError, match="2D block load of x that bmg forbids") as caught:
        copy(**surface)
    error = caught.value
    assert (error.check, error.location, error.argument) == ("block_io", line_of("the load"), "x")
    assert rule in str(error)


def test_a_forbidden_store():
    with pytest.raises(CheckError, match=r"2D block store of out.*width") as caught:
        copy(out_width=16)
    assert caught.value.location == line_of("the store")


def test_a_prefetch_for_a_loop_that_never_runs():
    with pytest.raises(CheckError, match=r"2D block prefetch of x.*height"):
        copy(turns=0, height=0)


def test_it_is_part_of_all_and_comes_before_what_follows_from_it():
    with without_native_builds("bmg", check="all") as runtime:
        with pytest.raises(CheckError, match="forbids"):
            copy(FLAT[:64], height=0)  # the hardware takes that for 2^24 rows, and so reads out of bounds
        assert [finding.check for finding in runtime.report().check_findings] == ["block_io"]


def test_a_chip_without_2d_blocks_has_no_such_rules():
    with without_native_builds("dg2", check="block_io"):
        assert not copy(height=0).any()
