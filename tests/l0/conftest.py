import functools
import os

import pytest

import xpu_core
from l0.harness import machine, remote


@functools.cache
def _stand_in():
    from l0.harness.standin import StandInXpu

    return StandInXpu().install()


@pytest.fixture
def xpu(request, monkeypatch):
    """A stand-in for torch.xpu over a simulated GPU, with xpu-core active on it. The test moves to another process."""
    if not remote.INSIDE:
        yield getattr(request, "param", machine.BMG)
        return
    monkeypatch.setenv("TRITON_CACHE_DIR", os.path.join(os.environ["XPU_CORE_CACHE_DIR"], "triton"))
    stand_in = _stand_in()
    with xpu_core.activate(device="gpu"):
        yield stand_in
    stand_in.index = 0


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "xpu" in pyfuncitem.funcargs and not remote.INSIDE:
        remote.send(pyfuncitem, pyfuncitem.funcargs["xpu"])
        return True
    return None
