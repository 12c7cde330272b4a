"""A failing `device_assert` is a Python error, and stops the kernel before it uses the bad value."""

import contextlib

import pytest
import torch
import triton
import triton.language as tl

import xpu_core
from support.stand_ins import StandInCompiler


@triton.jit
def require_rounds(rounds):
    tl.device_assert(rounds < 100, "too many rounds")


@triton.jit(debug=True)
def gather(table, indices, out, size, rounds):
    require_rounds(rounds)
    at = tl.arange(0, 16)[:, None] * 32 + tl.arange(0, 32)[None, :]
    total = 0.0
    for step in range(rounds):
        index = tl.load(indices + (tl.program_id(0) * rounds + step) * 512 + at)
        tl.device_assert((index >= 0) & (index < size), 'index "out" of range')
        total += tl.sum(tl.load(table + tl.trans(index)))
    tl.store(out + tl.program_id(0), total)


@pytest.mark.parametrize("target", [None, "bmg"])
def test_a_failed_assert_names_its_place_and_the_next_launch_works(target, capfd):
    table, out = torch.arange(10.0), torch.zeros(3)
    good = torch.randint(0, 10, (3, 2 * 512))
    bad = good.clone()
    bad[1, 900] = 2**45  # reading there would end the process
    with xpu_core.activate(target=target):
        with pytest.raises(xpu_core.DeviceAssertError, match=r'test_asserts.py:26: .* gather: index "out" of range'):
            gather[(3,)](table, bad, out, 10, 2)
        assert out[1] == 0
        with pytest.raises(xpu_core.DeviceAssertError, match="too many rounds"):
            gather[(3,)](table, good, out, 10, 101)
        gather[(3,)](table, good, out, 10, 2)
    assert torch.equal(out, table[good].sum(1))
    assert capfd.readouterr() == ("", "")


def build():
    return gather.warmup(torch.float32, torch.int64, torch.float32, 10, 2, grid=(1,))


def test_crashes_never_take_the_asserts_out_of_a_gpus_build(tmp_path):
    crashes, programs = [xpu_core.BuildError("std::bad_alloc", crashed=True) for _ in range(2)], []

    def answer(program, mode):
        programs.append(program)
        return crashes.pop() if crashes else 0

    settings = {"target": "bmg", "plugins": [StandInCompiler(answer)], "cache_dir": tmp_path}
    while crashes:
        with xpu_core.activate(**settings), contextlib.suppress(xpu_core.BuildError):
            build()
    with xpu_core.activate(**settings):
        build()
    assert len(programs) > 2
    assert all(b"assert_fail" in program.spirv for program in programs)
