"""Which kernels may get other warps. Each goes through Triton, and no native compiler runs."""

import itertools

import pytest
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st

import xpu_core
from support.stand_ins import StandInCompiler
from xpu_core._triton.ir.addresses import Affine, Symbol, Value, may_overlap
from xpu_core._triton.ir.hazards import why_warp_bound

READS_BACK, OVERWRITES, TWICE = "reads back memory", "overwrites its input", "writes twice"
CASES = []


def case(reason, num_warps=4):
    def register(function):
        CASES.append(pytest.param(kernel := triton.jit(function), num_warps, reason, id=function.__name__))
        return kernel

    return register


@case(READS_BACK)
def reads_the_last_turns_store(x, y, n):
    at = tl.arange(0, 128)
    for _ in range(n):
        tl.store(x + at, tl.load(x + 127 - at) + 1)


@case(READS_BACK)
def the_same_in_a_while_loop(x, y, n):
    at = tl.arange(0, 128)
    while n > 0:
        tl.store(x + at, tl.load(x + 127 - at) + 1)
        n -= 1


@case(None)
def a_barrier_ends_each_turn(x, y, n):
    at = tl.arange(0, 128)
    for _ in range(n):
        tl.store(x + at, tl.load(x + 127 - at) + 1)
        tl.debug_barrier()


@case(None)
def walks_a_row_in_place(x, y, n):
    for start in range(0, n, 128):
        at = x + tl.program_id(0) * n + start + tl.arange(0, 128)
        tl.store(at, tl.load(at) * 2)


@case(None)
def walks_it_backwards_with_a_moving_pointer(x, y, n):
    at = x + n + tl.arange(0, 128)
    for _ in range(n):
        tl.store(at, tl.load(at) * 2)
        at -= 128


@case(READS_BACK)
def its_blocks_overlap(x, y, n):
    for start in range(0, n, 127):
        at = x + start + tl.arange(0, 128)
        tl.store(at, tl.load(at) * 2)


@case(READS_BACK)
def reads_the_block_before(x, y, n):
    for start in range(128, n, 128):
        at = x + start + tl.arange(0, 128)
        tl.store(at, tl.load(at - 1) * 2)


@triton.jit
def double_tiles(x, columns, STEP: tl.constexpr):
    for start in range(0, columns, STEP):
        at = x + (tl.program_id(0) * 16 + tl.arange(0, 16))[:, None] * 128 + start + tl.arange(0, 32)[None, :]
        tl.store(at, tl.load(at) * 2)


@case(None)
def walks_tiles_side_by_side_in_place(x, y, n):
    double_tiles(x, 128, 32)


@case(READS_BACK)
def its_last_tile_wraps_into_the_next_row(x, y, n):
    double_tiles(x, 129, 32)


@case(READS_BACK)
def its_tiles_overlap(x, y, n):
    double_tiles(x, 62, 31)


@case(READS_BACK)
def its_tiles_have_no_known_end(x, y, n):
    double_tiles(x, n, 32)


@case(READS_BACK)
def its_stride_is_unknown(x, y, n):
    for row in range(n):
        at = x + row * n + tl.arange(0, 128)
        tl.store(at, tl.load(at) * 2)


@case(READS_BACK)
def walks_the_same_row_again(x, y, n):
    for _ in range(n):
        for start in range(0, n, 128):
            at = tl.arange(0, 128)
            tl.store(x + start + at, tl.load(x + start + 127 - at) * 2)


@case(READS_BACK)
def swaps_two_buffers(x, y, n):
    at = tl.arange(0, 128)
    for _ in range(n):
        tl.store(y + at, tl.load(x + 127 - at))
        x, y = y, x


@case(None)
def copies_between_two_buffers(x, y, n):
    for row in range(n):
        at = row * n + tl.arange(0, 128)
        tl.store(y + at, tl.load(x + at))


@case(READS_BACK)
def a_barrier_in_one_branch(x, y, n):
    tl.store(x + tl.arange(0, 128), 1.0)
    if n > 5:
        tl.debug_barrier()
    tl.store(y, tl.load(x + 77))


@case(READS_BACK)
def a_barrier_in_a_loop_that_may_not_run(x, y, n):
    tl.store(x + tl.arange(0, 128), 1.0)
    for _ in range(n):
        tl.debug_barrier()
    tl.store(y, tl.load(x + 77))


@case(None)
def stores_and_loads_in_different_branches(x, y, n):
    if n > 5:
        tl.store(x + tl.arange(0, 128), 1.0)
    else:
        tl.store(y, tl.load(x + 77))


@case(None)
def returns_after_its_store(x, y, n):
    if n > 5:
        tl.store(x + tl.arange(0, 128), 1.0)
        return
    tl.store(y, tl.load(x + 77))


@case(READS_BACK)
def reads_back_past_an_early_return(x, y, n):
    tl.store(x + tl.arange(0, 128), 1.0)
    if n > 5:
        tl.debug_barrier()
        return
    tl.store(y, tl.load(x + 77))


@case(READS_BACK)
def a_branch_picks_the_buffer(x, y, n):
    chosen = y
    if n > 5:
        chosen = x + tl.load(y).to(tl.int32)
    tl.store(chosen + tl.arange(0, 128), 1.0)
    tl.store(y, tl.load(x + 77))


@case(READS_BACK)
def stores_through_an_address_from_memory(x, y, n):
    tl.store(tl.load(y).to(tl.int64).to(tl.pointer_type(tl.float32)) + tl.arange(0, 128), 1.0)
    tl.store(y, tl.load(x + 77))


@case(READS_BACK)
def adds_to_what_it_cleared(x, y, n):
    tl.store(x + tl.arange(0, 128), 0.0)
    tl.atomic_add(x + 127 - tl.arange(0, 128), 1.0, sem="relaxed")


@case(OVERWRITES, num_warps=1)
def overwrites_the_last_turns_input(x, y, n):
    total = tl.zeros([128], tl.float32)
    for start in range(0, n, 128):
        tl.store(x + start + tl.arange(0, 128), total)
        tl.debug_barrier()
        total += tl.load(x + start + 128 + tl.arange(0, 128))


@case(TWICE, num_warps=1)
def corrects_one_element(x, y, n):
    tl.store(x + tl.arange(0, 128), 0.0)
    tl.store(x + n, 1.0)


@case(None, num_warps=1)
def writes_two_halves(x, y, n):
    tl.store(x + tl.arange(0, 128), 0.0)
    tl.store(x + 128 + tl.arange(0, 128), 1.0)


@case("reorder")
def flattens_in_any_order(x, y, n):
    tile = tl.load(x + tl.arange(0, 16)[:, None] + tl.arange(0, 64)[None, :] * n)
    tl.store(y + tl.arange(0, 1024), tl.reshape(tile, (1024,), can_reorder=True))


@case(None)
def sums_a_whole_tile(x, y, n):
    tl.store(y, tl.sum(tl.load(x + tl.arange(0, 16)[:, None] + tl.arange(0, 64)[None, :] * n)))


def source(kernel):
    return triton.compiler.ASTSource(kernel, {"x": "*fp32", "y": "*fp32", "n": "i32"})


@pytest.fixture(scope="module")
def runtime():
    always_spills = StandInCompiler(lambda program, mode: 65536 // program.num_warps)
    with xpu_core.activate(target="pvc", policy="fit", build_only=True, plugins=[always_spills]) as runtime:
        yield runtime


@pytest.mark.parametrize(("kernel", "num_warps", "reason"), CASES)
def test_the_reason(runtime, kernel, num_warps, reason):
    found = runtime.builder(source(kernel), {"num_warps": num_warps}).warps_pinned
    assert reason in (found or "") if reason else found is None


def test_fit_keeps_the_warps_across_a_back_edge_and_only_then(runtime):
    kernels = (runtime.compile(source(kernel)) for kernel in (reads_the_last_turns_store, walks_a_row_in_place))
    assert [kernel.metadata.num_warps for kernel in kernels] == [4, 64]


@settings(max_examples=500)
@given(
    axes=st.lists(st.tuples(st.integers(1, 4), st.integers(-24, 24)), min_size=1, max_size=3),
    step=st.integers(-8, 8).filter(bool),
    trips=st.integers(2, 4),
    shift=st.integers(-6, 6),
)
def test_tiles_that_are_said_to_be_apart_share_no_address(axes, step, trips, shift):
    counter = Symbol(trips=trips)
    tile = sum((Affine({}, 0, size - 1) * stride for size, stride in axes), Affine({counter: step}))
    earlier, later = (Value(frozenset([0]), tile + Affine({}, start, start)) for start in (0, shift))
    offsets = set(map(sum, itertools.product(*([at * stride for at in range(size)] for size, stride in axes))))
    meet = any(each + shift + step * turns in offsets for each in offsets for turns in range(1, trips))
    assert may_overlap(earlier, later, frozenset([counter])) or not meet


@pytest.fixture(scope="module")
def ttir(runtime):
    return runtime.compile(source(walks_a_row_in_place)).asm["ttir"]


@pytest.mark.parametrize(
    ("old", "new"),
    [("tt.store", "tt.next_years_store"), ("scf.for", "scf.parallel"), ("tt.return", "tt.return }"), ("module", "}")],
)
def test_what_is_not_understood_is_refused(ttir, old, new):
    assert why_warp_bound(ttir, 4) is None
    assert "does not understand" in why_warp_bound(ttir.replace(old, new.replace(" }", "\n}")), 4)


def test_strings_are_not_read_as_code(ttir):
    assertion = 'tt.assert %true, "tt.print pure = false } loc( \\22 {" : i1\ntt.return'
    assert why_warp_bound(ttir.replace("tt.return", assertion), 4) is None


@settings(max_examples=300)
@given(data=st.data())
def test_damaged_text_gives_a_reason_or_none_and_never_an_exception(ttir, data):
    code = ttir[ttir.index("module") : ttir.rindex("}") + 1]
    start = data.draw(st.integers(0, len(code)))
    found = why_warp_bound(code[:start] + code[start + data.draw(st.integers(1, 60)) :], 4)
    assert found is None or found.startswith("it")
