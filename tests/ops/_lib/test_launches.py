"""The ops launch as any other kernel does."""

import torch
import triton

from ops.helpers import randn
from xpu_core_kernels import softmax

HOOKS = triton.knobs.runtime if hasattr(triton, "knobs") else triton.compiler.CompiledKernel


def test_tritons_launch_hooks_see_warm_calls(monkeypatch):
    x, seen = randn(6, 64), []
    softmax(x).backward(x)
    monkeypatch.setattr(HOOKS, "launch_enter_hook", lambda about: seen.append(about.get()["name"]))
    softmax(x).backward(x)
    assert seen == ["softmax_forward", "softmax_backward"]


def test_the_profiler_names_an_op_that_needs_no_gradient():
    x = randn(6, 64).detach()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        softmax(x)
    assert "xpu_core_kernels::softmax" in {event.key for event in profile.key_averages()}
