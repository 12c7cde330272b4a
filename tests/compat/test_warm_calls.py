"""The short way through `kernel[grid](...)` must do what Triton's own would, on any Triton."""

import random

import pytest
import torch
import triton
import triton.language as tl
from triton.compiler import CompiledKernel

import xpu_core
from xpu_core._triton import patches

X = torch.zeros(64)
OFFSET = tl.constexpr(1)
HOOKS = triton.knobs.runtime if hasattr(triton, "knobs") else CompiledKernel


@triton.jit
def anything(first, second=5, FLAG: tl.constexpr = 0):
    pass


@triton.jit
def uses_global(x):
    tl.store(x, OFFSET)


@pytest.fixture
def asked(recorder, monkeypatch):
    """Grows each time that Triton's own `run` is called."""
    calls, original = [], patches._stock_run
    monkeypatch.setattr(patches, "_stock_run", lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs))
    return calls


def test_every_call_gets_the_kernel_and_the_bytes_that_triton_would_give(recorder, asked):
    rng = random.Random(0)
    values = [
        X,
        X[1:],
        X[4:],
        X.half(),
        None,
        True,
        False,
        0.5,
        0,
        1,
        2,
        16,
        17,
        -16,
        2**31,
        2**31 + 1,
        2**63,
        -(2**31),
    ]
    flags = [0, 1, True, 1.0, 0.0, -0.0, "1", None, tl.float32, (1, 2), tl.constexpr(1)]
    calls = [((value,), {}) for value in values] + [((X,), {"FLAG": flag}) for flag in flags]
    calls += [((X, 7, 2), {}), ((), {"FLAG": 2, "second": 7, "first": X}), ((X,), {"second": 16})]
    calls += [((X,), {"num_warps": warps}) for warps in (2, 4)]
    # Each call also follows each other one, whose generated function must decline it.
    pairs = [call for first in calls for second in calls for call in (first, second)]
    for args, kwargs in rng.sample(calls * 3, 3 * len(calls)) + pairs:
        ours = anything[(2, 3)](*args, **kwargs)
        assert ours is triton.JITFunction.run.__wrapped__(anything, *args, grid=(2, 3), warmup=False, **kwargs)
        assert recorder.launches[-1] == recorder.launches[-2]
    assert len(asked) <= len(calls)


def test_a_grid_function_sees_all_arguments_by_name(recorder, asked):
    for _ in range(3):
        anything[lambda meta: (meta["second"], meta["FLAG"], len(meta))](X, FLAG=7)
    assert ([grid for grid, _ in recorder.launches], len(asked)) == ([(5, 7, 3)] * 3, 1)


def test_hooks_that_are_added_later_see_every_launch(recorder, monkeypatch):
    seen = []
    for _ in range(3):
        anything[(1,)](X)
    with monkeypatch.context() as patch:
        patch.setattr(HOOKS, "launch_enter_hook", lambda about: seen.append(about.get()["name"]))
        anything[(1,)](X)
    monkeypatch.setattr(anything, "pre_run_hooks", [lambda *args, **kwargs: seen.append("before")])
    anything[(1,)](X)
    assert seen == ["anything", "before"]


def test_clearing_tritons_cache_or_turning_debug_on_is_noticed(asked, monkeypatch):
    for _ in range(3):
        plain = anything[(1,)](X)
    anything.device_caches.clear()
    for _ in range(3):
        anything[(1,)](X)
    assert len(asked) == 2
    monkeypatch.setenv("TRITON_DEBUG", "1")
    if hasattr(triton, "knobs"):
        monkeypatch.setattr(triton.knobs.runtime, "debug", True)
    assert anything[(1,)](X).metadata.debug
    assert not plain.metadata.debug


def test_a_changed_global_is_still_an_error(recorder, monkeypatch):
    for _ in range(2):
        uses_global[(1,)](X)
    monkeypatch.setitem(globals(), "OFFSET", tl.constexpr(2))
    with pytest.raises(RuntimeError, match="OFFSET has changed"):
        uses_global[(1,)](X)


def test_an_inner_runtime_has_kernels_of_its_own(recorder):
    outer = [anything[(1,)](X) for _ in range(2)]
    with xpu_core.activate(kernels={"anything": {"grf_mode": 256}}):
        assert [anything[(1,)](X).metadata.num_warps for _ in range(2)] == [4, 4]
    assert anything[(1,)](X) is outer[0]
    assert [build.mode for build in recorder.builds] == ["auto", "256"]
