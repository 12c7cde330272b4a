"""A compiler's fault is made by a plugin that changes an instruction in the SPIR-V."""

import contextlib
import dataclasses
from array import array

import pytest
import torch
import triton
import triton.language as tl
from triton.language import exp
from triton.language.extra import libdevice

import xpu_core
from support.kernels import line_of, run_add
from support.stand_ins import without_native_builds
from xpu_core import CheckError
from xpu_core_cpu import _plugin
from xpu_core_cpu._checks import reference
from xpu_core_cpu._translator.codes import Op


@pytest.fixture(autouse=True)
def runtime():
    with xpu_core.activate(device="cpu", check="reference") as runtime:
        yield runtime


class AddsForMultiplies:
    @xpu_core.hookimpl
    def xpu_compile(self, program, target):
        words, at = array("I", program.spirv), 5
        while at < len(words):
            if words[at] & 0xFFFF == Op.F_MUL:
                words[at] += Op.F_ADD - Op.F_MUL
            at += words[at] >> 16
        return _plugin.xpu_compile(dataclasses.replace(program, spirv=words.tobytes()), target)


@triton.jit
def scale(x, out, factor, turns):
    at = tl.program_id(0) * 32 + tl.arange(0, 32)
    values = tl.load(x + at)
    for _ in range(turns):
        values *= factor
    tl.store(out + at, values)  # the result


def test_a_miscompiled_kernel_is_told_from_a_right_one(runtime):
    x, out = torch.full((64,), 2.0), torch.zeros(64)
    x[40] = 2.01
    scale[(2,)](x, out, 2.0, 1)
    assert torch.equal(out, 2 * x)
    with xpu_core.activate(plugins=[AddsForMultiplies()]), pytest.raises(CheckError, match=r"4\.01.*4\.0") as caught:
        scale[(2,)](x, out, 2.0, 1)
    error = caught.value
    facts = (error.check, error.location, error.argument, error.program_id, error.offset)
    assert facts == ("reference", line_of("the result"), "out", (1, 0, 0), 40)
    assert not runtime.report().notes


@triton.jit
def larger(left, right):
    if left > right:
        right = left
    return right


@triton.jit
def awkward(x, out, sizes, eps):
    """What the interpreter gets wrong or refuses by itself, and a variance that cancels."""
    rows, at = tl.arange(0, 4)[:, None], tl.arange(0, 256)[None, :]
    inside = rows < sizes[0] and at < sizes[1]
    values = tl.load(x + rows * sizes[1] + at, inside, 0.0)
    wide, total = (values * values + 1).to(tl.float32), 0.0
    for turn in range(sizes[0]):
        total += turn.to(tl.float32) * eps.to(tl.float32)
    shifted = wide + 1000
    variance = tl.sum(shifted * shifted, 1) / 256 - libdevice.pow(tl.sum(shifted, 1) / 256, 2.0)
    running = tl.associative_scan(libdevice.tanh(wide), 0, larger) + tl.cumsum(exp(-wide), 1, reverse=True)
    tl.store(out + rows * sizes[1] + at, min(running, wide * 99) + total, inside)
    tl.store(out + 1000 + tl.arange(0, 4), variance + tl.argmax(wide, 1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_rounding_and_the_interpreters_own_gaps_raise_no_alarm(runtime, dtype):
    out = torch.zeros(1004, dtype=dtype)
    awkward[(1,)](torch.randn(3, 250).to(dtype), out, (3, 250), 0.5)
    assert out[:750].all()
    assert not runtime.report().notes


@triton.jit
def rounded(x):
    tl.store(x, libdevice.round(tl.load(x)))


def test_a_kernel_that_the_interpreter_cannot_run_is_named_in_the_report(runtime):
    x = torch.tensor([2.5])
    rounded[(1,)](x)
    assert x == 3
    (note,) = runtime.report().notes
    assert all(part in note for part in ("rounded", "not checked", "libdevice.round"))


def test_the_interpreter_leaves_this_process_as_it_was():
    before = dict(vars(tl)), dict(vars(tl.tensor))
    run_add()
    assert (vars(tl), vars(tl.tensor)) == before


def test_a_difference_is_no_finding_where_rounding_could_not_be_measured(runtime, monkeypatch):
    interpret = reference.interpret

    def failing_with_noise(*launch, noise_seed=None):
        assert noise_seed is None
        return interpret(*launch)

    monkeypatch.setattr(reference, "interpret", failing_with_noise)
    with xpu_core.activate(plugins=[AddsForMultiplies()]):
        scale[(2,)](torch.ones(64), torch.zeros(64), 2.0, 1)
    assert "could not tell how much rounding explains" in runtime.report().notes[0]


@triton.jit
def conditions(x, out, limit):
    at = tl.arange(0, 32)
    values = tl.load(x + at)
    chosen = (limit > 0.5) & ~(values > 0) | (~at == -3)
    tl.store(out + at, tl.where(chosen, values, 0.0) + tl.sum(chosen.to(tl.int32)))


def test_conditions_on_scalars_and_blocks_of_them_are_interpreted(runtime):
    conditions[(1,)](torch.randn(32), torch.zeros(32), 1.0)
    assert not runtime.report().notes


@pytest.mark.parametrize(
    ("check", "verdict"), [("reference", "has not passed the checks bounds, races"), ("all", "in the compiler")]
)
def test_a_compiler_is_blamed_only_once_the_other_checks_have_passed(check, verdict):
    with xpu_core.activate(check=check, plugins=[AddsForMultiplies()]), pytest.raises(CheckError, match=verdict):
        scale[(2,)](torch.ones(64), torch.zeros(64), 2.0, 1)


def test_and_not_where_the_lanes_of_a_warp_could_race():
    x = torch.ones(64)
    with xpu_core.activate(check="all", plugins=[AddsForMultiplies()]), pytest.raises(CheckError, match="one warp"):
        scale[(2,)](x, x, 2.0, 1)


@triton.jit
def later(left, right):
    return right + left * 0


@triton.jit
def undefined(x, out, zero, HOW: tl.constexpr):
    at = tl.arange(0, 256)
    if HOW == "max_contiguous":
        at = tl.max_contiguous(tl.multiple_of(at // 4 * 4, 4), 4)
    elif HOW == "multiple_of":
        at = tl.multiple_of(at + 1, 16) - 1
    elif HOW == "by zero":
        at += (at + 1) % zero * 0
    elif HOW == "shifts":
        at += (at << (zero + 32)) * 0
    elif HOW == "casts":
        at += (tl.load(x) + 1e30).to(tl.int32) * 0
    elif HOW == "order":
        at += tl.reduce(at, 0, later) * 0
    else:
        at = tl.max_contiguous(tl.multiple_of(at + zero, 16), 16)
    tl.store(out + tl.arange(0, 256), tl.load(x + at) * 3)


@pytest.mark.parametrize(
    "how", ["max_contiguous", "multiple_of", "by zero", "shifts", "casts", "order", "hints are true"]
)
def test_nor_where_the_kernel_does_something_undefined(how):
    with xpu_core.activate(check="all", plugins=[AddsForMultiplies()]), pytest.raises(CheckError, match=how) as caught:
        undefined[(1,)](torch.ones(256), torch.zeros(256), 0, how)
    assert ("compiler" in str(caught.value)) == (how == "hints are true")


@triton.jit
def tickets(counters, out, APART: tl.constexpr):
    at = tl.arange(0, 32)
    ticket = tl.atomic_add(counters + at * APART, 1)
    tl.store(out + tl.program_id(0) * 32 + at, (ticket + 1).to(tl.float32) * 3)


@pytest.mark.parametrize(("programs", "apart", "racers"), [(1, 1, None), (2, 1, "programs"), (1, 0, "elements")])
def test_only_atomics_that_meet_on_an_address_excuse_a_difference(programs, apart, racers):
    with xpu_core.activate(plugins=[AddsForMultiplies()]) as runtime:
        with contextlib.nullcontext() if racers else pytest.raises(CheckError):
            tickets[(programs,)](torch.zeros(32, dtype=torch.int32), torch.zeros(64), apart)
        assert [f"order of {racers}" in note for note in runtime.report().notes] == [True] * bool(racers)


@triton.jit
def product(a, b, out, PRECISION: tl.constexpr):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(out + at, tl.dot(tl.load(a + at), tl.load(b + at), input_precision=PRECISION))


def test_a_product_may_round_to_tf32_where_the_target_does():
    (a, b), out = torch.rand(2, 32, 32), torch.zeros(32, 32)
    with without_native_builds("bmg", check="reference") as runtime:
        product[(1,)](a, b, out, "tf32")
        assert (out - a @ b).abs().max() > 1e-4
        assert not runtime.report().notes
