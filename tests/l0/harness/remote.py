"""Runs a test in a long-lived process that has a simulated GPU, since the GPU is made by variables read at start-up."""

from __future__ import annotations

import functools
import os

import pytest

import xpu_core
from l0.harness.machine import LAYERS, Machine

INSIDE = "L0_TEST_INSIDE" in os.environ
_TIME_LIMIT_S = 800


def on(*machines: Machine):
    """Run a test that takes the fixture `xpu` on each of these. The default is `BMG`."""
    return pytest.mark.parametrize("xpu", machines, indirect=True, ids=lambda found: found.name)


@functools.cache
def _workers() -> xpu_core.Workers:
    return xpu_core.Workers(1, _TIME_LIMIT_S)


def send(item: pytest.Item, where: Machine) -> None:
    test = "::".join([str(item.path), *item.nodeid.split("::")[1:]])
    arguments = [test, "--keep-builds", os.environ["XPU_CORE_CACHE_DIR"], "--slow"]
    variables = where.environment(**LAYERS, L0_TEST_INSIDE="1")
    reply = _workers().run(f"{__name__}:receive", {"arguments": arguments}, env=variables, python=where.python())
    if reply.values or "1 passed" not in reply.log:
        pytest.fail(reply.log, pytrace=False)


def receive(request, data):
    return int(
        pytest.main(["-q", "-p", "no:cacheprovider", "--tb=short", "--disable-warnings", *request["arguments"]])
    ), b""
