import pickle

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st

import xpu_core
from support.kernels import line_of, run_norm
from xpu_core import CheckError, ConfigError


@pytest.fixture(autouse=True, scope="module")
def runtime():
    with xpu_core.activate(device="cpu", check="bounds") as runtime:
        yield runtime


@triton.jit
def put(pointer, value):
    tl.store(pointer, value)  # in a helper


@triton.jit
def copy(source, sink, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + at)  # the load
    tl.store(sink + at, values)  # the store


@triton.jit(do_not_specialize=["offset"], do_not_specialize_on_alignment=["x"])
def poke(x, offset):
    put(x + offset, 7.0)


def failure(kernel, grid, *args):
    with pytest.raises(CheckError) as caught:
        kernel[grid](*args)
    return caught.value


def test_a_load_past_the_end_names_all_that_is_needed_to_find_it():
    error = failure(copy, (4,), torch.ones(1101), torch.zeros(2048), 512)
    facts = (error.check, error.kernel, error.location, error.argument, error.program_id, error.offset)
    assert facts == ("bounds", "copy", line_of("the load"), "source", (2, 0, 0), 1101)
    assert all(part in str(error) for part in ("copy", line_of("the load"), "source[1101]", "(2, 0, 0)"))
    assert vars(pickle.loads(pickle.dumps(error))) == vars(error)


def test_a_store_past_a_view_is_stopped_and_the_kernel_still_works():
    memory = torch.zeros(1024)
    error = failure(copy, (2,), torch.ones(1024), memory[:1000], 512)
    assert (error.location, error.argument, error.offset) == (line_of("the store"), "sink", 1000)
    assert not memory[1000:].any()
    copy[(2,)](torch.ones(1024), memory, 512)
    assert memory.all()


@pytest.mark.parametrize("offset", [-1, 4, 2**30, -(2**31)])
def test_an_access_far_outside_the_allocation_leaves_the_process_alive(offset):
    error = failure(poke, (1,), torch.zeros(4), offset)
    assert (error.location, error.offset) == (line_of("in a helper"), offset)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 2), st.integers(1, 2)), max_size=3), st.randoms())
def test_exactly_the_elements_of_a_sliced_and_permuted_view_may_be_touched(axes, random):
    whole = torch.zeros([size * step + spare for size, spare, step in axes])
    view = whole[tuple(slice(spare, None, step) for _, spare, step in axes)]
    view = view.permute(random.sample(range(len(axes)), len(axes)))[None].expand(2, *[-1] * len(axes))
    stopped = 0
    for offset in range(-view.storage_offset() - 1, whole.numel()):
        try:
            poke[(1,)](view, offset)
        except CheckError:
            stopped += 1
    assert (view == 7).all()
    assert whole.count_nonzero() == view[0].numel() == view.storage_offset() + 1 + whole.numel() - stopped


@triton.jit
def rows(x, out, stride):
    row = tl.program_id(1)
    tl.store(out + row, tl.load(x + row * stride))


def test_an_offset_that_wraps_is_explained():
    x = torch.empty(2**31 + 1, dtype=torch.int8)[:: 2**30]
    error = failure(rows, (1, 3), x, torch.zeros(3), 2**30)
    assert (error.program_id, error.offset) == ((0, 2, 0), -(2**31))
    assert "tl.int64" in str(error)


@triton.jit
def tile(x, out, height, CHECKED: tl.constexpr):
    block = tl.make_block_ptr(x, (height, 16), (16, 1), (0, 0), (16, 16), (1, 0))
    values = tl.load(block, boundary_check=(0,), padding_option="zero") if CHECKED else tl.load(block)  # the block
    tl.store(out + tl.arange(0, 16), tl.sum(tl.dot(values, values), 0))


@pytest.mark.parametrize("target", [None, "pvc"])
def test_block_pointers(target):
    x, out = torch.ones(9, 16, dtype=torch.float16), torch.zeros(16)
    with xpu_core.activate(target=target):
        tile[(1,)](x, out, 9, True)
        assert out.tolist() == [81] * 16
        error = failure(tile, (1,), x, out, 16, False)
    assert (error.location, error.argument, error.offset) == (line_of("the block"), "x", 144)


@triton.jit
def ping_pong(even, odd, turns):
    for turn in range(turns):
        tl.atomic_add(even + turn + tl.arange(0, 1), 1.0)
        even, odd = odd, even


def test_a_pointer_that_changes_argument_is_held_against_the_right_one_also_in_a_16_bit_atomic():
    even, odd = torch.zeros(2, 8, dtype=torch.float16)
    ping_pong[(1,)](even[:5], odd[:4], 5)
    assert (even.tolist(), odd.sum()) == ([1, 0, 1, 0, 1, 0, 0, 0], 2)
    error = failure(ping_pong, (1,), even[:5], odd[:3], 5)
    assert (error.argument, error.offset) == ("odd", 3)


@triton.jit
def clear(x, count):
    for at in range(count):
        tl.store(x + at, 0)


def test_a_loop_that_the_compiler_may_turn_into_one_fill():
    x = torch.ones(64, dtype=torch.int32)
    assert failure(clear, (1,), x[:40], 50).offset == 40
    assert x[40:].all()


@triton.jit
def indirect(table, out):
    tl.store(out, tl.load(tl.load(table).to(tl.pointer_type(tl.float32))))


def test_an_address_from_memory_is_followed_and_the_report_says_that_it_is_not_checked(runtime):
    x, out = torch.ones(1), torch.zeros(1)
    indirect[(1,)](torch.tensor([x.data_ptr()]), out)
    assert out == 1
    assert [note.split()[1] for note in runtime.report().notes if "not checked" in note] == ["indirect"]


def test_bound_kernels_are_checked_too():
    launch = xpu_core.bind(poke, torch.zeros(4), 0)
    with pytest.raises(CheckError):
        launch((1,), torch.zeros(4), 4)
    launch((0,), torch.zeros(4), 4)


def test_checks_leave_the_targets_build_and_figures_alone():
    found = []
    for check in ((), "all"):
        with xpu_core.activate(target="pvc", check=check) as runtime:
            kernel = run_norm(4096)
        (record,) = runtime.report().kernels
        found.append((kernel.asm["zebin"], record.model_dump(exclude={"builds", "device_builds"})))
    assert found[0] == found[1]
    assert record.builds == 0


@pytest.mark.parametrize(
    ("settings", "message"), [({"check": "bounds,race"}, "'races'"), ({"build_only": True}, "nothing would be checked")]
)
def test_settings_that_would_check_nothing_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        xpu_core.activate(**settings)
