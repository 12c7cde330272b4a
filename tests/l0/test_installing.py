"""The wheel, built with and without the tools for its native parts."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from l0.harness import machine

SOURCE = machine.TESTS.parent / "packages/driver-l0"
NATIVE = {"_native.abi3.so", "_sycl8.so", "_sycl9.so"}
LAUNCH = """
from l0.harness.standin import StandInXpu
import xpu_core, xpu_core_l0._devices
from l0.harness import kernels
from l0.harness.trace import Trace

x = StandInXpu().install().empty(64)
print(xpu_core_l0.__file__, *xpu_core_l0._devices.list_devices(xpu_core.Workers(1, 60)))
if xpu_core.activate(device="gpu").device.driver == "l0":
    with Trace() as trace:
        kernels.add[(1,)](x, x, x, 64, 64)
    print(len(trace.launches), "launch")
"""


def build_wheel(folder, **variables):
    source = shutil.copytree(SOURCE, folder / "source", ignore=shutil.ignore_patterns("*.so", "build"))
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel"]
    roots = os.pathsep.join(str(machine.OPT / f"sycl-{major}") for major in (8, 9))
    environment = {**os.environ, "XPU_L0_SYCL_ROOTS": roots, **variables}
    return subprocess.run(command, cwd=source, env=environment, capture_output=True, text=True)


def unpack(folder):
    (wheel,) = folder.glob("source/dist/*-cp310-abi3-linux_*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return {path.name for path in folder.glob("site/xpu_core_l0/*.so")}


def launch_from(folder, where=machine.BMG):
    paths = f"{folder / 'site'}{os.pathsep}{where.environment()['PYTHONPATH']}"
    done = where.run("-c", LAUNCH, **machine.LAYERS, PATH="/nonexistent", PYTHONPATH=paths)
    assert done.stdout.startswith(str(folder / "site")), done.stderr
    return done.stdout


@pytest.mark.slow
def test_a_full_wheel_launches_on_both_libsycls_with_no_compiler(tmp_path):
    build_wheel(tmp_path).check_returncode()
    assert unpack(tmp_path) == NATIVE
    for where in (machine.BMG, machine.PVC):
        assert launch_from(tmp_path, where).endswith("1 launch\n")


@pytest.mark.parametrize(
    ("missing", "present", "words"),
    [
        (["CXX"], {"_native.abi3.so"}, "built without libsycl.so.9's shim"),
        pytest.param(["CC", "CXX"], set(), "built without its native launcher", marks=pytest.mark.slow),
    ],
)
def test_without_a_compiler_it_still_installs_and_names_what_is_missing(tmp_path, missing, present, words):
    build_wheel(tmp_path, **dict.fromkeys(missing, "/nonexistent")).check_returncode()
    assert unpack(tmp_path) == present
    assert words in launch_from(tmp_path)


def test_a_release_build_refuses_to_leave_a_part_out(tmp_path):
    done = build_wheel(tmp_path, CXX="/nonexistent", XPU_L0_REQUIRE_NATIVE="1")
    assert done.returncode
    assert "_sycl8.so cannot be built" in done.stderr


def test_the_stack_script_says_what_it_lacks_and_does_nothing_twice(tmp_path):
    def run(prefix):
        command = [sys.executable, machine.TESTS.parent / "tools/gpu_stack.py", prefix]
        return subprocess.run(command, env={"PATH": "/nonexistent"}, capture_output=True, text=True)

    refused = run(tmp_path)
    assert (refused.returncode, list(tmp_path.iterdir())) == (1, [])
    assert "no apt" in refused.stderr
    machine.old_stack()
    assert run(machine.OPT.parent).returncode == 0
