"""Runs a test in a long-lived process that has a simulated GPU, since the GPU is made by variables read at start-up."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass

import pytest

import xpu_core
from l0.harness import machine

INSIDE = "L0_TEST_INSIDE" in os.environ
_TIME_LIMIT_S = 800


@dataclass(frozen=True)
class Machine:
    name: str
    sycl: int = 8
    family: str = "pvc"
    variables: tuple[tuple[str, str], ...] = ()

    def environment(self) -> dict[str, str]:
        extra = {**machine.LAYERS, **machine.stock_driver_environment(), **dict(self.variables)}
        return machine.environment(self.sycl, self.family, L0_TEST_INSIDE="1", **extra)


SYCL8, SYCL9 = Machine("sycl8"), Machine("sycl9", sycl=9)


def on(*machines: Machine):
    """Run a test that takes the fixture `xpu` on each of these. The default is `SYCL8`."""
    return pytest.mark.parametrize("xpu", machines, indirect=True, ids=lambda found: found.name)


@functools.cache
def _workers() -> xpu_core.Workers:
    return xpu_core.Workers(1, _TIME_LIMIT_S)


def send(item: pytest.Item, where: Machine) -> None:
    test = "::".join([str(item.path), *item.nodeid.split("::")[1:]])
    arguments = [test, "--keep-builds", os.environ["XPU_CORE_CACHE_DIR"], "--slow"]
    reply = _workers().run(f"{__name__}:receive", {"arguments": arguments}, env=where.environment())
    if reply.values or "1 passed" not in reply.log:
        pytest.fail(reply.log, pytrace=False)


def receive(request, data):
    return int(
        pytest.main(["-q", "-p", "no:cacheprovider", "--tb=short", "--disable-warnings", *request["arguments"]])
    ), b""
