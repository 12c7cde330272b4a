"""The pytest plugin, on a small project of its own."""

import json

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
