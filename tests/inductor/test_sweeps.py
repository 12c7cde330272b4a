"""Compiled graphs against eager PyTorch: a slice of each sweep, and with --slow the rest. Odd seeds build for bmg."""

import pytest

import xpu_core
from inductor import generated
from support.sweeps import seeds


@pytest.fixture(autouse=True)
def _runtime(seed, no_cpp):
    with xpu_core.activate(device="cpu", target="bmg" if seed % 2 else None):
        yield


@pytest.mark.parametrize("seed", seeds(range(8), 400))
def test_a_generated_graph(seed):
    generated.check(seed)


@pytest.mark.parametrize("seed", seeds(range(0, 600, 75), 1200))
def test_an_operator_on_pytorchs_samples(seed):
    from inductor import opinfo  # this takes seconds

    opinfo.check(seed)
