"""Set-up for all tests: a cache of their own, no settings from outside, and no runtime left active."""

import os
import re
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import xpu_core

pytest.register_assert_rewrite("ops.helpers", "ops.spills")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")
    parser.addoption("--keep-builds", metavar="FOLDER", help="keep the build cache there, to speed up later runs")
    parser.addoption("--without-intel-triton", action="store_true", help="skip the tests that turn out to need it")


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        return  # an xdist worker has the controller's environment, and so shares its cache
    for name in [name for name in os.environ if name.startswith("XPU_CORE_") or name == "TRITON_DEBUG"]:
        del os.environ[name]
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is made.
    folder = config.getoption("--keep-builds")
    if folder is None:
        temporary = tempfile.TemporaryDirectory(prefix="xpu-core-tests-")
        config.add_cleanup(temporary.cleanup)
        folder = temporary.name
    os.environ["XPU_CORE_CACHE_DIR"] = str(Path(folder).absolute())


def _can_run(item, config):
    if item.get_closest_marker("slow") and not config.getoption("--slow"):
        return False
    if gpu := item.get_closest_marker("gpu"):
        import torch

        return any(getattr(torch, kind).is_available() for kind in gpu.args or ("xpu", "cuda"))
    return True


def pytest_collection_modifyitems(config, items):
    left_out = [item for item in items if not _can_run(item, config)]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(autouse=True)
def _same_random_inputs_on_every_run():
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def _no_runtime_outlives_its_module():
    before = xpu_core.active()
    yield
    while (runtime := xpu_core.active()) not in (before, None):
        runtime.close()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _skipped_if_it_lacks_intels_triton((yield), item)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _skipped_if_it_lacks_intels_triton((yield), collector)


def _skipped_if_it_lacks_intels_triton(report, node):
    lacks = re.compile(r"has no Intel backend|Intel's Triton is not installed|No module named 'triton[.\w]*intel")
    if report.failed and node.config.getoption("--without-intel-triton") and lacks.search(str(report.longrepr)):
        report.outcome, report.longrepr = "skipped", (str(node.path), 0, "needs Intel's Triton")
    return report
