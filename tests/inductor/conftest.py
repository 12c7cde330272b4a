import os

import pytest
import torch

import xpu_core
from inductor.helpers import Launches


@pytest.fixture(autouse=True, scope="session")
def _inductor_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", os.fspath(tmp_path_factory.mktemp("inductor")))
        yield


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        yield


@pytest.fixture
def no_cpp(monkeypatch):
    """Make any kernel of Inductor's C++ backend an error."""
    from torch._inductor.async_compile import AsyncCompile

    monkeypatch.setattr(AsyncCompile, "cpp_pybinding", lambda *args: pytest.fail("Inductor fell back to C++"))


@pytest.fixture
def launches(no_cpp):
    """The CPU device with no target. The test fails unless a Triton kernel really ran."""
    seen = Launches()
    with xpu_core.activate(device="cpu", plugins=[seen]):
        yield seen
    assert seen.counts, "no Triton kernel was launched"
