"""Profiles in `run`, `report`, `inspect` and pytest, and the gates on them."""

import pytest

import xpu_core
from support import slow_kernels as kernels
from support.programs import BUILDER, python, write_program
from support.programs import xpu_core as command
from support.slow_kernels import FLOAT, HALF, build, location
from xpu_core._cli.main import main

WIDE, NARROW = ((kernels.rows, HALF, HALF, 1024, width, 1, 1024) for width in (1024, 1021))
BLOCKS = (kernels.product, HALF, HALF, FLOAT, 64, "ieee")


@pytest.fixture
def call(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    return lambda *arguments: (main(list(map(str, arguments))), "".join(capsys.readouterr()))


@pytest.fixture
def saved(tmp_path):
    def saved(name, *arguments, **options):
        report = build(*arguments, **options)
        renamed = tuple(record.model_copy(update={"name": "kernel"}) for record in report.kernels)
        report.model_copy(update={"kernels": renamed}).save(tmp_path / f"{name}.json")
        return tmp_path / f"{name}.json"

    return saved


def test_the_table_has_the_findings_and_verbose_the_source(call, saved):
    path = saved("narrow", *NARROW)
    (code, brief), (_, verbose) = call("report", path), call("report", "-v", path)
    assert (code, "# row load" in brief) == (0, False)
    assert f"slow_kernels.py:{location('row load').rpartition(':')[2]}: loads move 2 bytes a lane" in brief
    assert "not times" in brief
    assert "8x2B" in next(line for line in verbose.splitlines() if "# row load" in line)
    assert "No findings." in call("report", saved("wide", *WIDE))[1]


@pytest.mark.parametrize(("kinds", "code"), [("narrow_access", 3), ("all", 3), ("spill, no-dpas", 0)])
def test_fail_on_fails_for_its_kinds_only(call, saved, kinds, code):
    assert call("report", saved("narrow", *NARROW), "--fail-on", kinds)[0] == code
    assert call("report", saved("wide", *WIDE), "--fail-on", kinds)[0] == 0


def test_a_gate_on_findings_fails_without_profiles(call, saved):
    blind = saved("blind", *WIDE, settings={"profile": False})
    for gate in (["--fail-on", "spill"], ["--baseline", saved("wide", *WIDE)]):
        code, shown = call("report", blind, *gate)
        assert (code, "has no profile" in shown) == (3, True)


@pytest.mark.parametrize(
    ("better", "worse", "loss"),
    [
        (WIDE, NARROW, "2 bytes a lane, down from 16"),
        (BLOCKS, (kernels.product, FLOAT, FLOAT, FLOAT, 64, "ieee"), "no longer uses the matrix engine"),
        (BLOCKS, (kernels.product_of_pointers, HALF, HALF, FLOAT, 64, 32), "no longer uses 2D block loads"),
    ],
    ids=["width", "dpas", "block io"],
)
def test_a_baseline_catches_what_a_kernel_lost(call, saved, better, worse, loss):
    better, worse = saved("better", *better), saved("worse", *worse)
    code, shown = call("report", "-q", worse, "--baseline", better)
    assert (code, loss in shown) == (3, True)
    assert call("report", better, "--baseline", worse)[0] == call("report", worse, "--baseline", worse)[0] == 0


def test_run_and_pytest_profile_for_a_gate_unasked(tmp_path):
    script = write_program(tmp_path / "script.py", BUILDER, "build(1024)")
    done = command("run", "--target", "bmg", "--fail-on", "narrow_access", script, check=False)
    assert (done.returncode, "unaligned, as x" in done.stderr) == (3, True)
    write_program(tmp_path / "test_it.py", BUILDER, "def test_narrow(): build(1024)\ndef test_spill(): build(8192)")
    done = python("-m", "pytest", "-rf", "--xpu-target=bmg", "--xpu-fail-on=spill", cwd=tmp_path, check=False)
    assert "FAILED test_it.py::test_spill" in done.stdout
    assert "1 failed, 1 passed" in done.stdout


def test_inspect_profiles_a_zebin_alone(call, tmp_path):
    class Keep:
        @xpu_core.hookimpl
        def xpu_select_grf(self, build):
            (tmp_path / "k.zebin").write_bytes(build("default").binary)

    (record,) = build(*NARROW, settings={"plugins": [Keep()]}).kernels
    code, shown = call("inspect", "-v", tmp_path / "k.zebin")
    assert (code, "loads move 2 bytes a lane" in shown) == (0, True)
    assert "8x2B" in next(line for line in shown.splitlines() if "# row load" in line)
    assert next(line for line in shown.splitlines() if line.endswith("all")).split()[0] == str(
        record.profile.counts["instructions"]
    )
