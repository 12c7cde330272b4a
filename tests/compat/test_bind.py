"""`xpu_core.bind`, on any Triton."""

import gc

import pytest
import torch
import triton
import triton.language as tl

import xpu_core

X, Y = torch.zeros(64), torch.ones(64)


@triton.jit
def fill(x, BLOCK: tl.constexpr, optional, step, n, value=0.5):
    tl.store(x + tl.arange(0, BLOCK) * step, value * n)


def test_it_launches_what_the_kernel_would(recorder):
    launch = xpu_core.bind(fill, X, 8, None, 1, 32, num_warps=2)
    assert recorder.launches == []
    for grid in [(3,), (3, 2), [3, 2, 4]]:
        launch(grid, Y, None, 1, 48, 2.5)
        fill[grid](Y, 8, None, 1, 48, 2.5, num_warps=2)
    assert recorder.launches[::2] == recorder.launches[1::2]
    assert [grid for grid, _ in recorder.launches[::2]] == [(3, 1, 1), (3, 2, 1), (3, 2, 4)]
    assert [build.num_warps for build in recorder.builds] == [2]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (((1,), X.half(), None, 1, 32, 0.5), "x that is a tensor of torch.float32"),
        (((1,), None, None, 1, 32, 0.5), "x that is a tensor"),
        (((1,), X[1:], None, 1, 32, 0.5), "x that starts at a multiple of 16"),
        (((1,), X, X, 1, 32, 0.5), "optional that is None"),
        (((1,), X, None, 2, 32, 0.5), "step that is 1"),
        (((1,), X, None, 1, 33, 0.5), "n that is a multiple of 16"),
        (((1,), X, None, 1, 2**40, 0.5), "outside"),
        (((1,), X, None, 1, 32), "x, optional, step, n, value, but got 4"),
        ((5, X, None, 1, 32, 0.5), "grid of 1 to 3"),
        (((1, 1, 1, 1), X, None, 1, 32, 0.5), "grid of 1 to 3"),
    ],
)
def test_arguments_that_break_what_was_compiled_in_are_refused(recorder, arguments, words):
    with pytest.raises(xpu_core.ArgumentError, match=words):
        xpu_core.bind(fill, X, 8, None, 1, 32)(*arguments)
    assert recorder.launches == []


def test_what_was_not_assumed_is_not_required(recorder):
    xpu_core.bind(fill, X[1:], 8, None, 3, 33)((1,), X, None, 1, 32, 0.5)
    assert len(recorder.launches) == 1


def test_it_outlives_its_runtime(recorder):
    with xpu_core.activate():
        launch = xpu_core.bind(fill, X, 8, None, 1, 32)
    gc.collect()
    launch((1,), X, None, 1, 32, 0.5)
    assert len(recorder.launches) == 1


def test_it_needs_a_runtime_and_a_plain_kernel():
    with pytest.raises(xpu_core.MissingComponentError, match="activate"):
        xpu_core.bind(fill, X, 8, None, 1, 32)
    with xpu_core.activate(device="cpu"), pytest.raises(xpu_core.ArgumentError, match="not Heuristics"):
        xpu_core.bind(triton.heuristics({})(fill), X, 8, None, 1, 32)
