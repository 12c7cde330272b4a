"""The ops launch as any other kernel does."""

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
