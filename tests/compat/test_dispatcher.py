"""`xpu_core.dispatcher`, on any Triton."""

import random

import pytest
import torch
import triton
import triton.language as tl

import xpu_core

X = torch.zeros(64)
HOOKS = triton.knobs.runtime if hasattr(triton, "knobs") else triton.compiler.CompiledKernel


@triton.jit
def anything(first, FLAG: tl.constexpr, second):
    pass


def test_every_call_launches_the_bytes_that_triton_would_and_asks_it_once(recorder, monkeypatch):
    values = [X[1:], X, X.half(), None, 0.5, 1, 16, 17, 2**31 + 1, 2**63 + 1]
    launch = xpu_core.dispatcher(anything, FLAG=3, num_warps=2)
    for value in values + random.Random(0).sample(values, len(values)):
        launch((2, 3), value, 5)
        anything[2, 3](value, 3, 5, num_warps=2)
        assert recorder.launches[-1] == recorder.launches[-2]
    monkeypatch.setattr(triton.JITFunction, "run", None)
    for value in values:
        launch((1,), value, 5)
    assert {build.num_warps for build in recorder.builds} == {2}


def test_an_aligned_tensor_does_not_make_do_with_an_unaligned_ones_build(recorder):
    launch = xpu_core.dispatcher(anything, FLAG=0)
    for tensor in (X[1:], X):
        launch((1,), tensor, 5)
    assert len(recorder.builds) == 2


def test_a_launch_hook_sees_every_launch(recorder, monkeypatch):
    launch, seen = xpu_core.dispatcher(anything, FLAG=0), []
    launch((1,), X, 5)
    monkeypatch.setattr(HOOKS, "launch_enter_hook", lambda about: seen.append(about.get()["name"]))
    for _ in range(2):
        launch((1,), X, 5)
    assert (seen, len(recorder.launches)) == (["anything"] * 2, 3)


def test_wrong_uses_are_refused(recorder):
    with pytest.raises(xpu_core.ArgumentError, match="a grid and first, second"):
        xpu_core.dispatcher(anything, FLAG=0)((1,), X)
    with pytest.raises(xpu_core.ArgumentError, match="not Heuristics"):
        xpu_core.dispatcher(triton.heuristics({})(anything))
