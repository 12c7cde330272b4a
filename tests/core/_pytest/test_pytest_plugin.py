"""The pytest plugin, on a small project of its own."""

import json
import re

import pytest

from support.programs import BUILDER, python, write_program

TESTS = """
    import pytest
    from kernel_library import build

    @pytest.fixture
    def prepared():
        return build(8192)

    def test_narrow():
        build(1024)

    def test_wide():
        build(8192)

    def test_wide_again():
        build(8192)

    def test_wide_in_a_fixture(prepared):
        pass

    def test_no_kernel():
        pass
"""


@pytest.fixture
def run(tmp_path):
    autotuned = "triton.autotune([triton.Config({})], [])(norm)"  # which needs a driver at import
    write_program(tmp_path / "kernel_library.py", BUILDER, autotuned)
    write_program(tmp_path / "conftest.py", "import kernel_library")
    write_program(tmp_path / "test_library.py", TESTS)
    return lambda *arguments: python("-m", "pytest", "-rf", *arguments, cwd=tmp_path, check=False)


@pytest.mark.parametrize("spread", [[], ["-n", "2"]], ids=["alone", "xdist"])
def test_each_test_whose_kernel_spills_fails_and_the_table_ends_the_run(run, tmp_path, spread):
    done = run("--xpu-target=pvc", "--xpu-max-spill=0", "--xpu-report=r.json", *spread)
    failed = {line.split("::")[1].split()[0] for line in done.stdout.splitlines() if line.startswith("FAILED test_")}
    assert failed == {"test_wide", "test_wide_again", "test_wide_in_a_fixture"}
    assert "3 failed, 2 passed" in done.stdout
    assert "2 kernels" in done.stdout.partition("= xpu-core =")[2]
    kernels = json.loads((tmp_path / "r.json").read_text())["kernels"]
    assert sorted(kernel["spill_bytes"] > 0 for kernel in kernels) == [False, True]


def test_the_fit_policy_makes_them_pass_and_its_report_is_a_baseline(run):
    assert run("--xpu-target=pvc", "--xpu-max-spill=0", "--xpu-policy=fit", "--xpu-report=r.json").returncode == 0
    assert "3 failed" in run("--xpu-target=pvc", "--xpu-baseline=r.json").stdout


def test_a_kernel_that_spills_outside_any_test_fails_the_run(run, tmp_path):
    write_program(tmp_path / "test_library.py", "import kernel_library as k; k.build(8192)\ndef test_nothing(): pass")
    done = run("--xpu-target=pvc", "--xpu-max-spill=0")
    assert done.returncode == 1
    assert "FAILED outside any test: norm" in done.stdout


LIBRARY = """
    import torch, triton, triton.language as tl

    @triton.jit
    def helper(x):
        return x + 1

    @triton.jit
    def given(x):
        return x

    @triton.autotune([triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 64})], [])
    @triton.jit
    def fill(out, F: tl.constexpr, BLOCK: tl.constexpr):
        tl.store(out + tl.arange(0, BLOCK), F(helper(0.0)))

    def filled(size):
        out = torch.zeros(size, device="xpu" if torch.xpu.is_available() else "meta")
        fill[(1,)](out, given)
        return out[0]
"""


def test_a_librarys_intel_branch_is_checked_a_finding_fails_one_test_and_unbuilt_kernels_are_listed(tmp_path):
    write_program(tmp_path / "library.py", LIBRARY)
    write_program(tmp_path / "never_imported.py", "import triton\n@triton.jit()\ndef forgotten(): pass")
    (tmp_path / ".venv").mkdir()
    write_program(tmp_path / ".venv" / "foreign.py", "import triton\n@triton.jit\ndef foreign(): pass")
    tests = (f"def test_{size}(): assert filled({size}) == 1" for size in (16, 48, 64))
    write_program(tmp_path / "test_library.py", "from library import filled", *tests)

    def run(*arguments):
        arguments = ("-m", "pytest", "-rf", "--xpu-target=pvc", "--xpu-emulate", "--xpu-report=r.json", *arguments)
        output = python(*arguments, cwd=tmp_path, check=False).stdout
        return output, re.findall(r"^FAILED test_library.py::test_(\d+) - (\S+)", output, re.MULTILINE)

    output, failed = run("--xpu-check=bounds", "--xpu-autotune=all", "-n", "1")
    assert [(size, error.startswith("xpu_core")) for size, error in failed] == [("16", True), ("48", True)]
    assert "not built (1):\n  forgotten  never_imported.py:3\n" in output
    assert [kernel["name"] for kernel in json.loads((tmp_path / "r.json").read_text())["unbuilt"]] == ["forgotten"]
    output, failed = run("--xpu-build-only", "--xpu-autotune=first")
    assert [error for _, error in failed] == ["AssertionError:"] * 3
    assert "1 kernel," in output


def test_a_slow_build_shows_itself_past_the_capture(run, tmp_path):
    write_program(tmp_path / "conftest.py", "from xpu_core._runtime import progress; progress._FIRST_S = 0")
    assert "xpu-core: still building norm" in run("--xpu-target=pvc", "-k", "narrow").stderr


@pytest.mark.parametrize("arguments", [["--xpu-max-spill=0"], ["--xpu-target=pcv"]])
def test_wrong_options_are_a_usage_error(run, arguments):
    done = run(*arguments)
    assert done.returncode == pytest.ExitCode.USAGE_ERROR
    assert "xpu-core: " in done.stderr


def test_it_does_nothing_unless_asked(tmp_path):
    test = (
        "import sys\ndef test_it():\n    assert not {'triton', 'torch', 'xpu_core._runtime.runtime'} & set(sys.modules)"
    )
    assert (
        "= xpu-core =" not in python("-m", "pytest", write_program(tmp_path / "test_a.py", test), cwd=tmp_path).stdout
    )
