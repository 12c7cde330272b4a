"""examples/albert.py, run as a user would. It fails by itself where a tensor is more than 1e-5 from eager's."""

import re

import pytest

import xpu_core
from inductor.helpers import ROOT, python

EXAMPLE = ROOT / "examples/albert.py"
RESULTS = r"masked-lm: 1 tensors, at most \S+ from eager\nquestion-answering: 28 tensors, at most \S+ from eager\n"


def run_with_report(path, *options, size, **variables):
    python("-m", "xpu_core", "run", *options, "--report", path, EXAMPLE, "--size", size, **variables)
    return xpu_core.Report.load(path).kernels


@pytest.mark.parametrize("size", ["tiny", pytest.param("base", marks=pytest.mark.slow)])
def test_both_tasks_match_eager_in_silence_and_a_second_process_builds_nothing(size, tmp_path):
    done = python(EXAMPLE, "--size", size, CXX="/no/compiler")
    assert re.fullmatch(RESULTS, done.stdout)
    assert done.stderr == ""
    kernels = run_with_report(tmp_path / "report.json", size=size)
    assert len(kernels) > 20
    assert sum(kernel.builds for kernel in kernels) == 0


@pytest.mark.slow
def test_no_kernel_spills_on_bmg_at_hidden_size_4096(tmp_path):
    kernels = run_with_report(tmp_path / "report.json", "--target", "bmg", "--build-only", size="xxlarge")
    assert len(kernels) > 20
    assert {(kernel.target, kernel.spill_bytes) for kernel in kernels} == {("bmg", 0)}
    assert any(" spills " in note for kernel in kernels for note in kernel.notes)


@pytest.mark.slow
@pytest.mark.parametrize("size", ["tiny", "base"])
def test_the_kernels_that_fit_bmg_match_eager(size, tmp_path):
    kernels = run_with_report(tmp_path / "report.json", "--target=bmg", "--policy=fit", "--max-spill=0", size=size)
    assert len(kernels) > 20
