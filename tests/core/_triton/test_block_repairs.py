"""Kernels that Intel's Triton by itself builds with a wrong or a forbidden 2D block access."""

import re

import pytest
import torch
import triton
import triton.language as tl

from support.stand_ins import without_native_builds

needs_descriptors = pytest.mark.skipif(not hasattr(tl, "make_tensor_descriptor"), reason="needs triton-xpu 3.7")
pytestmark = pytest.mark.filterwarnings("ignore:tl.make_block_ptr is deprecated")


@pytest.fixture(scope="module", autouse=True)
def _bmg():
    with without_native_builds("bmg", check="bounds,block_io"):
        yield


def run(kernel, *arguments, **options):
    """Launch one program, and give the kinds of 2D block instruction in its build."""
    code = kernel[(1,)](*arguments, **options).asm["llir"]
    names = re.findall(r"call .*2d_?block_?(load|read|store|write|prefetch)", code.lower())
    return {{"read": "load", "write": "store"}.get(name, name) for name in names}


def numbers(count):
    return (torch.arange(count) % 251).half()


@triton.jit
def times_identity(tile):
    at = tl.arange(0, 32)
    return tl.dot(tile, (at[:, None] == at[None, :]).to(tile.dtype))


@triton.jit
def store_square(out, tile):
    tl.store(out + tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :], tile)


@triton.jit
def sum_tiles(
    a,
    out,
    turns,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    PITCH: tl.constexpr,
    SKIP: tl.constexpr,
    COLUMN: tl.constexpr,
    STEP: tl.constexpr,
    PAD: tl.constexpr,
):
    tile = tl.make_block_ptr(a + SKIP, [HEIGHT, WIDTH], [PITCH, 1], [0, COLUMN], [32, 32], [1, 0])
    total = tl.zeros((32, 32), tl.float32)
    for _ in range(turns):
        total += times_identity(tl.load(tile, boundary_check=(0, 1), padding_option=PAD))
        tile = tl.advance(tile, (0, STEP))
    store_square(out, total)


def summed(height=32, width=64, pitch=128, skip=0, column=0, step=32, pad="zero"):
    a, out = numbers(8192), torch.zeros(32, 32)
    kinds = run(sum_tiles, a, out, 2, height, width, pitch, skip, column, step, pad)
    padded = torch.full((32, 256), 0.0 if pad == "zero" else torch.nan)
    padded[:height, 64 : 64 + width] = a.as_strided((height, width), (pitch, 1), skip)
    expected = sum(padded[:, 64 + start : 96 + start] @ torch.eye(32) for start in (column, column + step))
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)
    return kinds - {"store"}


@pytest.mark.parametrize("surface", [{}, {"height": 1, "width": 32, "pitch": 32}, {"skip": 8, "column": 2}], ids=str)
def test_an_allowed_surface_keeps_its_loads_and_prefetches(surface):
    assert summed(**surface) == {"load", "prefetch"}


@pytest.mark.parametrize(
    "surface",
    [
        {"height": 0},
        {"width": 16},
        pytest.param({"width": 33}, marks=pytest.mark.slow),
        pytest.param({"width": 24, "pitch": 24}, marks=pytest.mark.slow),
        {"pitch": 0},
        pytest.param({"pitch": 48}, marks=pytest.mark.slow),
        {"height": 1, "pitch": 1 << 31},
        {"pitch": 64, "skip": 8},
        pytest.param({"skip": 1}, marks=pytest.mark.slow),
        {"column": 3},
        pytest.param({"column": -2, "skip": 8, "step": 0}, marks=pytest.mark.slow),
        {"step": 5},
    ],
    ids=str,
)
def test_a_forbidden_surface_gets_neither(surface):
    assert not summed(**surface)


@pytest.mark.parametrize("target", ["bmg", "dg2"])
@pytest.mark.parametrize("surface", [{"height": 20, "pad": "nan"}, {"width": 34, "column": 6}], ids=str)
def test_edges_are_padded_as_was_asked(surface, target):
    with without_native_builds(target, check="reference") as runtime:
        summed(**surface)
        assert not runtime.report().notes


@triton.jit
def add_bias(a, bias, out):
    tile = times_identity(tl.load(a + tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]))
    store_square(out, tile + tl.load(tl.make_block_ptr(bias, [1, 64], [64, 1], [0, 0], [1, 32], [1, 0])))


def test_a_block_of_one_row_is_broadcast_over_a_product():
    a, bias, out = numbers(1024), numbers(64), torch.zeros(32, 32)
    run(add_bias, a, bias, out)
    assert torch.equal(out, a.view(32, 32).float() + bias[:32])


@triton.jit
def store_product(a, out, row_stride, column_stride, WIDTH: tl.constexpr):
    tile = times_identity(tl.load(a + tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]))
    place = tl.make_block_ptr(out, [32, WIDTH], [row_stride, column_stride], [0, 0], [32, 32], [1, 0])
    tl.store(place, tile, boundary_check=(0, 1))


@pytest.mark.parametrize(
    ("strides", "width", "is_allowed"),
    [((48, 1), 32, True), ((1, 48), 32, False), ((33, 1), 32, False), ((48, 1), 8, False)],
)
def test_stores(strides, width, is_allowed):
    a, out, expected = numbers(1024), torch.zeros(2048), torch.zeros(2048)
    assert ("store" in run(store_product, a, out, *strides, width)) == is_allowed
    expected.as_strided((32, width), strides).copy_(a.view(32, 32)[:, :width])
    assert torch.equal(out, expected)


@triton.jit
def square_in_bfloat16(a, out):
    tile = tl.load(a + tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :])
    store_square(out, tl.dot(tile, tile, out_dtype=tl.bfloat16))


@pytest.mark.parametrize("target", ["mtl", "dg2"])
def test_a_product_in_bfloat16_on_a_chip_without_that_arithmetic(target):
    a, out = torch.randint(-1, 2, (32, 32)).bfloat16(), torch.zeros(32, 32)
    with without_native_builds(target, check="reference") as runtime:
        run(square_in_bfloat16, a, out)
        assert not runtime.report().notes
    assert torch.equal(out, a.float() @ a.float())


@triton.jit
def leading_columns(x, y, WIDTH: tl.constexpr, SIZE: tl.constexpr, STORES: tl.constexpr):
    at = tl.arange(0, SIZE)
    apart = at % WIDTH + at // WIDTH * 96
    tl.store(y + (apart if STORES else at), tl.load(x + (at if STORES else apart)))


@pytest.mark.parametrize(("width", "size", "dtype"), [(32, 4096, torch.half), (64, 1024, torch.uint8)])
def test_rows_under_a_flat_index_are_gathered(width, size, dtype):
    x, y = numbers(size // width * 96).to(dtype), torch.zeros(size, dtype=dtype)
    assert not run(leading_columns, x, y, width, size, False)
    assert torch.equal(y.view(-1, width), x.view(-1, 96)[:, :width])


def test_a_row_under_a_flat_index_is_scattered():
    x, y = numbers(64).byte(), torch.zeros(96, dtype=torch.uint8)
    assert not run(leading_columns, x, y, 64, 64, True, num_warps=1)
    assert torch.equal(y[:64], x)


@triton.jit
def product_of_pointers(a, out, turns, PITCH: tl.constexpr):
    at = tl.arange(0, 32)
    total, place = tl.zeros((32, 32), tl.float32), a + at[:, None] * PITCH + at[None, :]
    for _ in range(turns):
        total += tl.dot((at[:, None] == at[None, :]).to(tl.float16), tl.load(place))
        place += 32 * PITCH
    store_square(out, total)


@needs_descriptors
@pytest.mark.parametrize(
    ("pitch", "skip", "has_blocks"), [(32, 0, True), (64, 24, True), (72, 8, True), (40, 8, False)]
)
def test_a_tensor_of_pointers_gets_a_surface_that_is_allowed(pitch, skip, has_blocks):
    a, out = numbers(8192), torch.zeros(32, 32)
    assert ("load" in run(product_of_pointers, a[skip:], out, 2, pitch)) == has_blocks
    assert torch.equal(out, a.as_strided((2, 32, 32), (32 * pitch, pitch, 1), skip).float().sum(0))


@triton.jit
def one_of_many(a, out, which, height, stride, MULTIPLIES: tl.constexpr):
    matrices = tl.make_tensor_descriptor(a, [3, height, 64], [stride, 64, 1], [1, 32, 32])
    tile = matrices.load([which, 0, 0]).reshape(32, 32)
    store_square(out, times_identity(tile) if MULTIPLIES else tile)


@needs_descriptors
@pytest.mark.parametrize("multiplies", [False, True])
@pytest.mark.parametrize(("which", "height", "gap"), [(2, 32, 0), (0, 20, 0), (2, 32, 16), (3, 32, 0)])
def test_one_matrix_of_a_descriptor_of_many(which, height, gap, multiplies):
    a, out, expected = numbers(16384), torch.ones(32, 32), torch.zeros(4, 32, 32)
    assert "load" in run(one_of_many, a, out, which, height, height * 64 + gap, multiplies)
    expected[:3, :height] = a.as_strided((3, height, 32), (height * 64 + gap, 64, 1))
    assert torch.equal(out, expected[which])


@triton.jit
def store_transposed(a, out, which):
    rows, depth = tl.arange(0, 64)[:, None], tl.arange(0, 32)[None, :]
    product = times_identity(tl.load(a + rows * 32 + depth)).to(tl.float16)
    matrices = tl.make_tensor_descriptor(out, [3, 32, 64], [2048, 64, 1], [1, 32, 64])
    matrices.store([which, 0, 0], tl.trans(product).reshape(1, 32, 64))


@needs_descriptors
def test_a_transposed_product_into_one_matrix_of_many():
    a, out, expected = numbers(2048), torch.zeros(3, 32, 64).half(), torch.zeros(3, 32, 64).half()
    run(store_transposed, a, out, 2, num_warps=16)
    expected[2] = a.view(64, 32).t()
    assert torch.equal(out, expected)


@triton.jit
def shifted(a, out, shift, STORES: tl.constexpr, CLAMPS: tl.constexpr):
    column = 16 * (tl.maximum(shift, 0) if CLAMPS else shift)
    place = tl.make_block_ptr(out if STORES else a, [32, 64], [128, 1], [0, column], [32, 32], [1, 0])
    if STORES:
        tile = tl.load(a + tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :])
        tl.store(place, times_identity(tile).to(tl.float16), boundary_check=(0, 1))
    else:
        store_square(out, times_identity(tl.load(place, boundary_check=(0, 1), padding_option="zero")))


def test_columns_before_the_first_of_a_view_are_neither_read_nor_written():
    a, out, written = torch.ones(4096).half(), torch.zeros(32, 32), torch.zeros(32, 128).half()
    run(shifted, a[24:], out, -1, False, False)
    run(shifted, a, written[:, 24:], -1, True, False)
    assert out.sum(0).tolist() == [0] * 16 + [32] * 16
    assert written.sum(0).tolist() == [0] * 24 + [32] * 16 + [0] * 88


@triton.jit
def shifted_by_a_product(a, out, first, second):
    shifted(a, out, first * second, False, False)


def test_nor_where_the_column_is_a_product_of_arguments():
    out = torch.ones(32, 32)
    run(shifted_by_a_product, torch.ones(4096).half()[24:], out, -1, 2)
    assert not out.any()


def test_a_column_that_cannot_be_negative_keeps_its_blocks():
    assert "load" in run(shifted, numbers(4096), torch.zeros(32, 32), 2, False, True)


@triton.jit
def copy_two_rows(source, target, first, stride):
    block = tl.make_block_ptr(source, [first + 2, 32], [stride, 1], [first, 0], [2, 32], [1, 0])
    place = tl.make_block_ptr(target, [first + 2, 32], [stride, 1], [first, 0], [2, 32], [1, 0])
    tl.store(place, tl.load(block, boundary_check=(0, 1)), boundary_check=(0, 1))


@pytest.mark.parametrize(("first", "stride"), [(0, 1 << 31), (1 << 21, 1024)])
def test_elements_from_the_two_to_the_31st_on(first, stride):
    memory = torch.empty((first + 2) * stride, dtype=torch.uint8).view(-1, stride)  # only a few pages are touched
    memory[first:, :64] = rows = torch.arange(128, dtype=torch.uint8).view(2, 64)
    run(copy_two_rows, memory[:, :32], memory[:, 32:], first, stride)
    assert torch.equal(memory[first:, 32:64], rows[:, :32])
