"""Intel's validation layer and leak checker, and the size of the process, over many launches and loads."""

import json
import os
import re
import subprocess
import sys

import pytest

from l0.harness import machine

CHECKS = {**machine.LAYERS, "ZEL_ENABLE_BASIC_LEAK_CHECKER": "1"}
#: Less than one lost float object in each of 100,000 launches.
FLAT_BYTES = 2 << 20


def python(*arguments, sycl=8, **variables):
    environment = {**os.environ, **machine.environment(sycl, **variables)}
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("sycl", [8, 9])
def test_the_validation_layer_and_the_leak_checker_find_nothing(sycl):
    report = python("-m", "l0.harness.soak", "1000", "20", sycl=sycl, **CHECKS).stderr
    assert re.search(r"zeModuleCreate = 23 .*zeModuleDestroy = 23", report)
    assert "LEAK" not in report


def test_the_leak_checker_would_notice_a_lost_object():
    code = "from xpu_core_l0._ze import device, handle; handle.Context(device.list_gpus()[0][0])"
    assert "LEAK = 1" in python("-c", code, **CHECKS).stderr


def test_no_handle_is_used_after_it_is_destroyed():
    done = python("-m", "l0.harness.soak", "1000", "20", **machine.LAYERS, ZE_ENABLE_HANDLE_LIFETIME="1")
    assert done.stderr == ""


@pytest.mark.parametrize(
    ("sycl", "launches"), [(8, 100_000), *(pytest.param(sycl, 1_000_000, marks=pytest.mark.slow) for sycl in (8, 9))]
)
def test_memory_stays_flat_over_many_launches_and_a_thousand_loads(sycl, launches):
    growth = json.loads(python("-m", "l0.harness.soak", str(launches), "1000", sycl=sycl).stdout)
    assert growth.keys() == {"queue", "list", "load"}
    assert max(growth.values()) < FLAT_BYTES, growth
