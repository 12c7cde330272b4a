"""Intel's validation layer and leak checker, and the size of the process, over many launches and loads."""

import json
import re

import pytest

from l0.harness.machine import BMG, LAYERS, PVC

CHECKS = {**LAYERS, "ZEL_ENABLE_BASIC_LEAK_CHECKER": "1"}
#: Less than one lost float object in each of 100,000 launches.
FLAT_BYTES = 2 << 20


@pytest.mark.parametrize("where", [BMG, PVC], ids=lambda where: where.name)
def test_the_validation_layer_and_the_leak_checker_find_nothing(where):
    report = where.run("-m", "l0.harness.soak", "1000", "20", **CHECKS).stderr
    assert re.search(r"zeModuleCreate = 43 .*zeModuleDestroy = 43", report)
    assert "LEAK" not in report


def test_the_leak_checker_would_notice_a_lost_object():
    code = "from xpu_core_l0._ze import device, handle; handle.Context(device.list_gpus()[0][0])"
    assert "LEAK = 1" in BMG.run("-c", code, **CHECKS).stderr


def test_no_handle_is_used_after_it_is_destroyed():
    # This check takes a new immediate list for a closed one.
    variables = {"ZE_ENABLE_HANDLE_LIFETIME": "1", "UR_L0_USE_IMMEDIATE_COMMANDLISTS": "0"}
    done = BMG.run("-m", "l0.harness.soak", "1000", "20", **LAYERS, **variables)
    assert done.stderr == ""


@pytest.mark.parametrize(
    ("where", "launches"),
    [(BMG, 100_000), *(pytest.param(where, 1_000_000, marks=pytest.mark.slow) for where in (BMG, PVC))],
)
def test_memory_stays_flat_over_many_launches_and_a_thousand_loads(where, launches):
    growth = json.loads(where.run("-m", "l0.harness.soak", launches, "1000").stdout)
    assert growth.keys() == {"queue", "list", "load"}
    assert max(growth.values()) < FLAT_BYTES, growth
