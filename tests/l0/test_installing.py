"""Our own launcher is there after each way to install, or one warning says why not."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from l0.harness import machine
from support.programs import uv
from xpu_core_l0._host import recipes

SOURCE = machine.TESTS.parent / "packages/driver-l0"
NATIVE = {"_native.abi3.so", "_sycl8.so", "_sycl9.so"}
NO_COMPILERS = {"CC": "/nonexistent", "CXX": "/nonexistent"}
BARE = {"PATH": "/nonexistent"}
LAUNCH = """
import warnings
from l0.harness.standin import StandInXpu
import xpu_core, xpu_core_l0
from l0.harness import kernels
from l0.harness.trace import Trace

warnings.simplefilter("always", RuntimeWarning)
x = StandInXpu().install().empty(64)
xpu_core.activate(device="gpu").close()
print(xpu_core_l0.__file__, driver := xpu_core.activate(device="gpu").device.driver)
if driver == "l0":
    with Trace() as trace:
        kernels.add[(1,)](x, x, x, 64, 64)
    print(len(trace.launches), "launch")
"""


def copy_source(folder):
    version = "core/src/xpu_core/__init__.py"
    (folder / version).parent.mkdir(parents=True)
    shutil.copy(SOURCE.parent / version, folder / version)
    return shutil.copytree(SOURCE, folder / "source", ignore=shutil.ignore_patterns("*.so", "build", "__pycache__"))


def build_wheel(folder, **variables):
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel"]
    roots = os.pathsep.join(str(machine.OPT / f"sycl-{major}") for major in (8, 9))
    environment = {**os.environ, "XPU_L0_SYCL_ROOTS": roots, **variables}
    return subprocess.run(command, cwd=copy_source(folder), env=environment, capture_output=True, text=True)


def unpack(folder):
    (wheel,) = folder.glob("source/dist/*-cp310-abi3-linux_*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return parts(folder)


def parts(folder):
    return {path.name for path in folder.glob("site/xpu_core_l0/*.so")}


def start(folder, where=machine.BMG, **variables):
    paths = f"{folder / 'site'}{os.pathsep}{where.environment()['PYTHONPATH']}"
    done = where.run("-c", LAUNCH, **machine.LAYERS, PYTHONPATH=paths, XPU_CORE_CACHE_DIR=str(folder), **variables)
    assert done.stdout.startswith(str(folder / "site")), done.stderr
    return done


def assert_launches(folder, where=machine.BMG, **variables):
    done = start(folder, where, **variables)
    assert (done.stdout.endswith(" l0\n1 launch\n"), done.stderr) == (True, "")


def assert_warns_once(words, folder, where=machine.BMG, **variables):
    done = start(folder, where, **variables)
    assert (done.stdout.endswith(" triton\n"), done.stderr.count("RuntimeWarning")) == (True, 1)
    assert words in done.stderr


def test_what_an_install_left_out_is_built_at_the_first_use_and_then_needs_no_compiler(tmp_path):
    build_wheel(tmp_path, **NO_COMPILERS).check_returncode()
    assert unpack(tmp_path) == set()
    assert_launches(tmp_path)
    assert_launches(tmp_path, **BARE)
    words = "the shim for libsycl.so.8 must be compiled, and no C++ compiler is on the PATH. Install g++, or"
    assert_warns_once(words, tmp_path, machine.PVC, **BARE)


@pytest.mark.slow
def test_a_full_wheel_launches_on_both_libsycls_with_no_compiler_and_no_part_outlives_its_sources(tmp_path):
    build_wheel(tmp_path).check_returncode()
    assert unpack(tmp_path) == NATIVE
    for where in (machine.BMG, machine.PVC):
        assert_launches(tmp_path, where, **BARE)
    with (tmp_path / "site/xpu_core_l0/_host/arguments.h").open("a") as source:
        source.write("#error edited since\n")
    assert_warns_once("#error edited since", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize("origin", ["git", "wheel"])
def test_an_install_before_pytorch_launches_and_so_does_an_upgrade_of_libsycl(tmp_path, installer, origin):
    """The environment of the install has no SYCL at all."""
    if origin == "git":
        source, git = copy_source(tmp_path), ["git", "-c", "user.name=a", "-c", "user.email=a@example.org"]
        for arguments in (["init"], ["add", "."], ["commit", "-m", "all"]):
            subprocess.run([*git, *arguments], cwd=source, check=True, capture_output=True)
        requirement = f"git+{source.as_uri()}"
    else:
        build_wheel(tmp_path).check_returncode()
        (requirement,) = tmp_path.glob("source/dist/*.whl")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    python = ("--python", tmp_path / "env/bin/python")
    pip = [sys.executable, "-m", "pip", *python, "install"] if installer == "pip" else [uv(), "pip", "install", *python]
    subprocess.run([*pip, "--no-deps", "--no-cache-dir", requirement], check=True)
    (tmp_path / "site").symlink_to(next(tmp_path.glob("env/lib/*/site-packages")))
    assert parts(tmp_path) == (NATIVE if origin == "wheel" else {"_native.abi3.so"})
    for where in (machine.PVC, machine.BMG):
        assert_launches(tmp_path, where, **(BARE if origin == "wheel" else {}))


@pytest.mark.slow
def test_a_shim_that_does_not_load_is_built_again(tmp_path):
    build_wheel(tmp_path).check_returncode()
    unpack(tmp_path)
    shim = tmp_path / "site/xpu_core_l0/_sycl9.so"
    shim.write_bytes(shim.read_bytes().replace(b"_ZN4sycl3_V1", b"_ZN4sycl3_V7"))  # as if for a later release
    assert_launches(tmp_path)


def test_each_thing_that_a_build_lacks_is_named(tmp_path, monkeypatch):
    with pytest.raises(recipes.CompileError, match=r"the headers of \S+libsycl.so.10 are not installed. Reinstall"):
        recipes.shim(10, tmp_path / "lib/libsycl.so.10")
    monkeypatch.setattr("sysconfig.get_path", lambda name: tmp_path)
    with pytest.raises(recipes.CompileError, match=r"has no Python.h. Install Python's headers"):
        recipes.launcher()
    monkeypatch.setenv("CC", "gcc-99 -O1")
    with pytest.raises(recipes.CompileError, match="CC names gcc-99, which is not a program"):
        recipes.launcher()


def test_a_release_build_refuses_to_leave_a_part_out(tmp_path):
    done = build_wheel(tmp_path, **NO_COMPILERS, XPU_L0_REQUIRE_NATIVE="1")
    assert done.returncode
    assert "_native.abi3.so cannot be built" in done.stderr
