import pytest
import torch
import triton
import triton.language as tl

import xpu_core
from support.kernels import line_of
from xpu_core import CheckError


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
