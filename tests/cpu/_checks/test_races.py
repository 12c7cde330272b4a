import dataclasses
from array import array

import pytest
import torch
import triton
import triton.language as tl

import xpu_core
from support.kernels import line_of, run_norm
from xpu_core import CheckError
from xpu_core_cpu import _plugin
from xpu_core_cpu._translator.codes import Op


@pytest.fixture(autouse=True, scope="module")
def runtime():
    with xpu_core.activate(device="cpu", check="races") as runtime:
        yield runtime


@triton.jit(do_not_specialize=["step", "shift"])
def move(source, sink, step, shift):
    at = tl.program_id(0) * step + tl.arange(0, 64)
    tl.store(sink + at, tl.load(source + at + shift) + tl.program_id(0))  # the move


def test_two_programs_store_to_one_element():
    x = torch.zeros(256, dtype=torch.bfloat16)
    with pytest.raises(CheckError, match=r"program \([01], 0, 0\) stores it at") as caught:
        move[(2,)](x, x.clone(), 63, 0)
    error = caught.value
    assert (error.check, error.location, error.argument, error.offset) == ("races", line_of("the move"), "sink", 63)


@pytest.mark.parametrize("shift", [-1, 1])
def test_a_program_loads_what_another_stores_through_another_argument(shift):
    x = torch.zeros(512, dtype=torch.bfloat16)[128:]
    with pytest.raises(CheckError, match="loads"):
        move[(2,)](x, x[:256], 64, shift)


def test_neighbours_shared_inputs_work_in_place_and_later_launches_are_no_race():
    x = torch.zeros(512, dtype=torch.bfloat16)
    for _ in range(2):
        move[(4,)](x, x, 64, 0)
        move[(4,)](x[:256], x[256:], 64, 0)
    assert x[::64].tolist() == [0, 2, 4, 6, 0, 3, 6, 9]


@triton.jit
def total(x, out, lock, HOW: tl.constexpr):
    at = tl.arange(0, 256)
    values = tl.load(x + tl.program_id(0) * 256 + at)
    if HOW == "cleared here" and tl.program_id(0) == 0:
        tl.store(out + at, 0.0)
    if HOW == "lock":
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
    if HOW == "lock" or HOW == "plain":
        tl.store(out + at, tl.load(out + at) + values)
        tl.debug_barrier()
        tl.atomic_xchg(lock, 0)
    elif HOW == "last one sums":
        tl.store(x + tl.program_id(0) * 256 + at, values)
        if tl.atomic_add(lock, 1) == 7:
            tl.store(out + at, tl.sum(tl.load(x + tl.arange(0, 8)[:, None] * 256 + at), 0))
    else:
        tl.atomic_add(out + at, values)


def run_total(how):
    out = torch.zeros(256)
    total[(8,)](torch.ones(8, 256), out, torch.zeros(1, dtype=torch.int32), how)
    return out


@pytest.mark.parametrize("how", ["atomic", "lock", "last one sums"])
def test_what_atomics_order_is_no_race(how):
    assert (run_total(how) == 8).all()


@pytest.mark.parametrize("how", ["plain", "cleared here"])
def test_an_atomic_that_orders_nothing_hides_no_race(how):
    with pytest.raises(CheckError, match="races"):
        run_total(how)


@triton.jit(do_not_specialize=["flip"])
def exchange(x, scratch, out, flip, HOW: tl.constexpr):
    at = tl.arange(0, 1024)
    if HOW == "load first":
        before = tl.load(scratch + (at ^ flip))
    tl.store(scratch + at, tl.load(x + at))  # the write
    if HOW == "barrier":
        tl.debug_barrier()
    if HOW == "store again":
        tl.store(scratch + (at ^ flip), 0.0)
    elif HOW == "atomic":
        tl.atomic_add(scratch + (at ^ flip), 1.0, sem="relaxed")
    elif HOW == "load first":
        tl.store(out + at, before)
    else:
        tl.store(out + at, tl.load(scratch + (at ^ flip)))  # the read


@pytest.mark.parametrize("how", ["load", "load first", "store again", "atomic"])
def test_two_warps_of_a_program_race_even_where_the_data_hides_it(how):
    if how == "atomic" and not hasattr(tl, "make_tensor_descriptor"):
        pytest.skip("Triton 3.3 puts a barrier before every atomic")
    x = torch.ones(1024)
    with pytest.raises(CheckError, match=r"warp \d of program \(0, 0, 0\) .* its warp \d .*debug_barrier") as caught:
        exchange[(1,)](x, x.clone(), x.clone(), 1023, how)
    assert (caught.value.check, caught.value.argument) == ("races", "scratch")
    assert line_of("the write") in str(caught.value)
    assert (line_of("the read") in str(caught.value)) == (how == "load")


@pytest.mark.parametrize(("how", "warps"), [("barrier", 4), ("load", 1)])
def test_a_barrier_or_a_single_warp_orders_them(how, warps):
    x, out = torch.arange(1024.0), torch.zeros(1024)
    exchange[(1,)](x, torch.zeros(1024), out, 1023, how, num_warps=warps)
    assert torch.equal(out, x.flip(0))


@triton.jit
def count_up(counter, out, SHARED: tl.constexpr):
    seen = tl.load(counter)
    tl.store(counter, seen + 1)
    if SHARED:
        tl.store(out + tl.arange(0, 1024), seen)


def test_a_load_that_all_warps_make_is_a_race_only_if_another_warp_uses_it():
    counter, out = torch.zeros(1), torch.zeros(1024)
    count_up[(1,)](counter, out, False)
    assert counter == 1
    with pytest.raises(CheckError, match=r"counter\[0\]"):
        count_up[(1,)](counter, out, True)


class DropsBarriers:
    """A stand-in for a compiler that forgets them."""

    @xpu_core.hookimpl
    def xpu_compile(self, program, target):
        words, at = array("I", program.spirv), 5
        while at < len(words):
            if words[at] & 0xFFFF == Op.CONTROL_BARRIER:
                words[at] += Op.NOP - Op.CONTROL_BARRIER
            at += words[at] >> 16
        return _plugin.xpu_compile(dataclasses.replace(program, spirv=words.tobytes()), target)


def test_a_race_through_local_memory():
    run_norm(1024)
    with xpu_core.activate(plugins=[DropsBarriers()]), pytest.raises(CheckError, match="left out a barrier") as caught:
        run_norm(1024)
    assert (caught.value.check, caught.value.argument) == ("races", "local memory")


@triton.jit
def store_then_dot(x, scratch, out):
    rows = tl.arange(0, 32)
    at = rows[:, None] * 32 + rows[None, :]
    tl.store(scratch + at, tl.load(x + at))
    identity = (rows[:, None] == rows[None, :]).to(tl.float16)
    tl.store(out + at, tl.dot(tl.load(scratch + at).to(tl.float16), identity))


@pytest.mark.skipif(not hasattr(tl, "make_tensor_descriptor"), reason="Triton 3.3 reads it back in the same layout")
def test_a_race_that_only_the_layout_of_2d_blocks_has():
    with xpu_core.activate(target="bmg"), pytest.raises(CheckError, match="no barrier between"):
        store_then_dot[(1,)](torch.arange(1.0, 1025), torch.zeros(1024), torch.zeros(1024))
