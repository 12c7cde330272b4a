"""A program's accesses to one address keep their order: in a warp, and across the warps that a policy gave it."""

import re

import pytest
import torch
import triton
import triton.language as tl

import xpu_core
from support.stand_ins import StandInCompiler


@triton.jit
def permute(x, out, N: tl.constexpr, FLIP: tl.constexpr):
    at = tl.arange(0, N)
    tl.store((x if out is None else out) + (at ^ FLIP), tl.load(x + at))


@triton.jit
def shift_again_and_again(x, turns, step, last):
    """With constant offsets, LLVM would see that no lane loads what it stores itself, and load only once."""
    at = tl.arange(0, 32)
    for _ in range(turns):
        tl.store(x + at, tl.load(x + at + step) + tl.load(x + last - at))


@triton.jit
def write_twice(x):
    at = tl.arange(0, 32)
    tl.store(x + at, 1.0)
    tl.store(x + 31 - at, 2.0)


@triton.jit(noinline=True)
def _last_of(x):
    return tl.load(x + 31)


@triton.jit
def read_back_in_a_function(x):
    at = tl.arange(0, 32)
    tl.store(x + at, at + 1)
    tl.store(x + 32 + at, _last_of(x))


@pytest.mark.parametrize("settings", [{}, {"target": "bmg"}, {"check": "bounds"}], ids=["cpu", "bmg", "checked"])
class TestAWarpRunsInStep:
    @pytest.fixture(autouse=True)
    def _runtime(self, settings):
        with xpu_core.activate(device="cpu", **settings):
            yield

    @pytest.mark.parametrize(("size", "warps"), [(32, 1), (256, 1), (128, 4)])
    def test_all_lanes_load_before_any_stores(self, size, warps):
        x = torch.arange(size)
        permute[(1,)](x, None, size, 31, num_warps=warps)
        assert torch.equal(x, torch.arange(size) ^ 31)

    def test_through_two_arguments(self):
        x, apart = torch.arange(36.0), torch.empty(32)
        permute[(1,)](x, apart, 32, 31, num_warps=1)
        permute[(1,)](x, x[4:], 32, 31, num_warps=1)
        assert apart.tolist() == x[4:].tolist() == list(range(31, -1, -1))

    def test_from_turn_to_turn(self):
        x, want = torch.arange(34), torch.arange(34)
        shift_again_and_again[(1,)](x, 3, 2, 31, num_warps=1)
        for _ in range(3):
            want[:32] = want[2:] + want[:32].flip(0)
        assert torch.equal(x, want)

    def test_the_later_store_wins(self):
        write_twice[(1,)](x := torch.zeros(32), num_warps=1)
        assert x.tolist() == [2] * 32

    def test_in_a_function_that_is_not_inlined(self):
        read_back_in_a_function[(1,)](x := torch.zeros(64, dtype=torch.int32), num_warps=1)
        assert x[32:].tolist() == [32] * 32


@triton.jit
def with_state(x, state, new_state, out, R: tl.constexpr, C: tl.constexpr):
    columns = tl.arange(0, C)
    at = tl.arange(0, R)[:, None] * C + columns[None, :]
    values, before = tl.load(x + at), tl.load(out + at)
    total = tl.sum(values * values)
    old = tl.load(state + columns)
    tl.store(out + at, values * total + before + old[None, :])
    tl.store((state if new_state is None else new_state) + columns, old + 1)


def barriers_in(kernel):
    return len(re.findall(r"(?:gpu|ttg)\.barrier", kernel.asm["ttgir"]))


@pytest.mark.parametrize("two_arguments", [False, True])
@pytest.mark.parametrize("settings", [{"policy": "fit"}, {"kernels": {"*": {"num_warps": 32}}}], ids=["fit", "config"])
def test_other_warps_keep_the_result_of_a_load_and_a_store_over_it(settings, two_arguments):
    spilling = StandInCompiler(lambda program, mode: 4096 * (program.num_warps < 32))
    x, state, out = torch.zeros(32, 512), torch.zeros(512), torch.zeros(32, 512)
    arguments = (x, state, state if two_arguments else None, out, 32, 512)
    with xpu_core.activate(target="bmg", plugins=[spilling], **settings):
        assert with_state[(1,)](*arguments).metadata.num_warps == 32
    assert out.count_nonzero() == 0
    assert state.tolist() == [1] * 512
    with xpu_core.activate(target="bmg", plugins=[spilling], build_only=True, **settings):
        assert barriers_in(with_state[(1,)](*arguments)), "they are in the GPU's build, not only in the CPU's"


@triton.jit
def update(x, y, n):
    for start in range(0, n, 512):
        at = start + tl.arange(0, 512)
        tl.store(y + at, tl.load(x + at) + 1)


@triton.jit
def update_a_few(x, y, n):
    at = tl.arange(0, 32)
    tl.store(y + at, tl.load(x + at) + 1)


@triton.jit
def two_passes(x, y, n):
    for start in range(0, n, 512):
        tl.store(y + start + tl.arange(0, 512), 1.0)
    for start in range(0, n, 512):
        at = n - start - tl.arange(0, 512)
        tl.store(x + at, tl.load(y + at))


@pytest.fixture(scope="module")
def build():
    with xpu_core.activate(target="bmg", build_only=True, plugins=[StandInCompiler({"128": 0})]) as runtime:
        signature = {"x": "*fp32", "y": "*fp32", "n": "i32"}
        yield lambda kernel, **known: runtime.compile(triton.compiler.ASTSource(kernel, signature), **known)


@pytest.mark.parametrize(
    ("kernel", "aliases", "barriers"),
    [
        (update_a_few, None, 0),
        (update_a_few, [], 0),
        (update_a_few, [["x", "y"]], 1),
        (update, [["x", "y"]], 0),
        (two_passes, [], 1),
    ],
    ids=["as written", "apart", "several warps load an element", "each element in its place", "between two loops"],
)
def test_a_gpu_gets_no_barrier_that_it_does_not_need(build, kernel, aliases, barriers):
    assert barriers_in(build(kernel, aliases=aliases)) == barriers


def test_a_barrier_fences_global_memory(build):
    fences = re.findall(r"call .*@_Z7barrierj\(i32 (\d)\)", build(update_a_few, aliases=[["x", "y"]]).asm["llir"])
    assert fences == ["3"]


def test_an_alias_must_be_a_pointer(build):
    with pytest.raises(xpu_core.ConfigError, match="aliases names n, but the pointers of update are"):
        build(update, aliases=[["x", "n"]])
