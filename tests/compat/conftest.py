"""These tests run on whichever Triton is first on the path. run.py takes them through several."""

import dataclasses
import importlib.util
from pathlib import Path

import pytest

import xpu_core

_BACKEND = Path(importlib.util.find_spec("triton").origin).with_name("backends") / "intel"
_FOR_STOCK = ["test_moe_builds_for_cuda.py", "test_on_stock_triton.py", "test_ops_build_for_cuda.py"]
collect_ignore = (
    _FOR_STOCK if (_BACKEND / "lib").exists() else ["test_on_intels_triton.py", "test_tritons_own_tools.py"]
)


class StandInDevice:
    """Takes the SPIR-V as its native code, and writes down each launch as a driver would bind it."""

    def __init__(self):
        self.launches, self.builds = [], []
        target = dataclasses.replace(xpu_core.describe_target("cri"), compiler="stand-in", driver_version="1.14.37020")
        self.device = xpu_core.Device(
            driver="stand-in", description="recorder", torch_type="cpu", target=target, compute_units=1
        )

    @xpu_core.hookimpl
    def xpu_devices(self):
        return [self.device]

    @xpu_core.hookimpl
    def xpu_compile(self, program, mode):
        return xpu_core.NativeCode(binary=program.spirv, registers=128 if mode == "auto" else int(mode), spill_bytes=0)

    @xpu_core.hookimpl
    def xpu_launch(self, build):
        self.builds.append(build)

        def launch(x, y, z, stream, *values):
            self.launches.append(((x, y, z), xpu_core.pack_arguments(build.program, self.device, values)))

        launch.close = lambda: None
        return launch


@pytest.fixture
def recorder():
    device = StandInDevice()
    with xpu_core.activate(device="cpu", plugins=[device]):
        yield device
