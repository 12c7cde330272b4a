"""Reports as JSON and in a terminal, and baselines."""

import io

import pytest
from rich.console import Console

import xpu_core
from support.programs import xpu_core as command
from xpu_core._report.gates import Gate
from xpu_core._report.model import merge_reports
from xpu_core._report.table import render_table


@pytest.fixture
def gate_of(tmp_path):
    return lambda baseline: baseline.save(tmp_path / "baseline.json") or Gate(None, tmp_path / "baseline.json")


def test_json_comes_back_whole(hostile, tmp_path):
    hostile.save(tmp_path / "r.json")
    assert xpu_core.Report.load(tmp_path / "r.json") == hostile


def test_the_least_report_of_format_1_opens(tmp_path):
    (tmp_path / "r.json").write_text(
        '{"format": 1, "device": "cpu", "target": "pvc", "kernels": [{"name": "rms", "grf": 256, "num_warps": 4,'
        '"spill_bytes": 4096, "default_spill_bytes": 16384, "builds": 2, "reason": "..."}]}'
    )
    baseline = xpu_core.Report.load(tmp_path / "r.json")
    worse = baseline.kernels[0].model_copy(update={"target": "pvc", "spill_bytes": 8192})
    assert "up from 4096" in Gate(None, tmp_path / "r.json").failures([worse])[0]


@pytest.mark.parametrize(
    ("changes", "found"),
    [
        ({}, None),
        ({"spill_bytes": 0, "occupancy": 0.25}, None),
        ({"spill_bytes": 1 << 20}, "up from"),
        ({"occupancy": 0.25}, "25% occupancy, down from 50%"),
        ({"signature": "other blocks"}, None),
        ({"name": "fresh"}, "and is new"),
        ({"name": "fresh", "spill_bytes": 0}, None),
    ],
)
def test_what_counts_as_a_regression(report, gate_of, changes, found):
    now = report.model_copy(update={"kernels": (report.kernels[-1].model_copy(update=changes),)})
    assert [found in line for line in gate_of(report).failures(now.kernels)] == ([True] if found else [])


def test_the_table_shows_each_trial_and_keeps_names_as_text(hostile):
    screen = io.StringIO()
    Console(file=screen, width=400).print(render_table(hostile, details=True))
    shown = screen.getvalue()
    assert shown.count("tried ") == sum(len(kernel.trials) for kernel in hostile.kernels)
    assert "[red][/x]\\x1b[2J" in shown
    assert "\x1b" not in shown
    assert "kernels.py:" in shown


def from_another_compiler(report):
    changes = {"compiler": "IGC 0.1", "spill_bytes": 0}
    return report.model_copy(update={"kernels": tuple(kernel.model_copy(update=changes) for kernel in report.kernels)})


def test_records_of_two_compilers_are_not_merged_and_each_is_compared_with_its_own(report, gate_of):
    other = from_another_compiler(report)
    both = merge_reports([report, other, report])
    assert len(both.kernels) == 2 * len(report.kernels)
    spilling = other.model_copy(update={"kernels": (other.kernels[-1].model_copy(update={"spill_bytes": 64}),)})
    assert "up from 0" in gate_of(both).failures(spilling.kernels)[0]
    assert gate_of(both).failures(report.kernels) == gate_of(both).compiler_changes(report.kernels) == []


def test_a_baseline_from_another_compiler_says_so_before_its_regressions(report, tmp_path):
    report.save(tmp_path / "now.json")
    from_another_compiler(report).save(tmp_path / "old.json")
    done = command("report", "-q", tmp_path / "now.json", "--baseline", tmp_path / "old.json", check=False)
    first, *_, last = done.stdout.splitlines()
    assert first.startswith("The baseline for pvc is from another compiler (IGC 0.1)")
    assert (done.returncode, last[:7]) == (3, "FAILED:")
