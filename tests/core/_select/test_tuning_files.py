"""Tuning files."""

import json
import signal

import pytest

import xpu_core
from support.kernels import run_add, run_norm
from support.programs import BUILDER, python, write_program


@pytest.fixture
def tuning(tmp_path):
    path = tmp_path / "tuning.json"
    with xpu_core.activate(target="pvc", policy="fit") as runtime:
        run_norm(4096)
    runtime.report().save_tuning(path)
    return path


def edit(path, **changes):
    data = json.loads(path.read_text())
    data["kernels"][0] |= changes
    path.write_text(json.dumps(data))


def test_production_builds_the_tuned_variant_alone(decide, tuning, tmp_path):
    searched = decide(4096, policy="fit")
    record = decide(4096, tuning_file=tuning, cache_dir=tmp_path / "empty")
    assert (record.decided_by, record.builds, len(record.trials)) == ("tuning file", 1, 1)
    fields = {"grf", "num_warps", "spill_bytes", "default_spill_bytes", "reason"}
    assert record.model_dump(include=fields) == searched.model_dump(include=fields)


def test_saving_keeps_other_entries_and_is_stable(tuning):
    with xpu_core.activate(target="pvc", tuning_file=tuning) as runtime:
        run_add()
    runtime.report().save_tuning(tuning)
    both = tuning.read_text()
    assert [entry["name"] for entry in json.loads(both)["kernels"]] == ["add", "norm"]
    with xpu_core.activate(target="pvc", tuning_file=tuning) as runtime:
        run_norm(4096)
    runtime.report().save_tuning(tuning)
    assert tuning.read_text() == both


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"code": "0123"}, "code, or Triton's reading of it, has changed"),
        ({"compiler": "IGC 0.1"}, "made with the compiler IGC 0.1"),
        ({"grf_mode": 512}, "no grf_mode 512"),
        ({"num_warps": 4}, "now spills"),
    ],
)
def test_a_stale_entry_is_ignored_with_a_reason(decide, tuning, changes, reason):
    edit(tuning, **changes)
    record = decide(4096, tuning_file=tuning)
    assert (record.decided_by, record.grf) == ("spill", 256)
    assert reason in record.notes[0]


def test_the_config_wins_over_an_entry(decide, tuning):
    record = decide(4096, tuning_file=tuning, policy="fit", kernels={"norm": {"grf_mode": 256}})
    assert record.grf == 256
    assert "grf_mode is now set to 256" in record.notes[0]


def test_an_entry_survives_moving_the_kernel_but_not_editing_it(tmp_path):
    run = """
        with xpu_core.activate(target="pvc", build_only=True, tuning_file=sys.argv[1] or None) as runtime:
            build(1024)
        print(runtime.report().kernels[0].decided_by)
        runtime.report().save_tuning(sys.argv[2])
    """
    path, spare = tmp_path / "tuning.json", tmp_path / "spare.json"
    python(write_program(tmp_path / "a.py", BUILDER, run), "", path)
    assert python(write_program(tmp_path / "b.py", "\n" * 9, BUILDER, run), path, spare).stdout == "tuning file\n"
    edited = BUILDER.replace("* scale", "+ scale")
    assert python(write_program(tmp_path / "c.py", edited, run), path, spare).stdout == "spill\n"


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace('"128"', "128").replace('"format": 1', '"format": "1"').encode(),
        lambda text: text.replace('"128"', '"Small"').replace('"pvc"', '"PVC"').encode(),
        lambda text: text.replace("grf_mode", "GRF-Mode").replace('"kernels"', '"Kernels"').encode(),
    ],
)
def test_a_file_as_people_save_it_reads_the_same(decide, tuning, resave):
    expected = decide(4096, tuning_file=tuning)
    tuning.write_bytes(resave(tuning.read_text()))
    assert decide(4096, tuning_file=tuning) == expected


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text.replace("num_warps", "num_wraps", 2), r"num_wraps\. Did you mean num_warps"),
        (lambda text: text[:100], "not valid JSON"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "has format 2.* Upgrade"),
        (lambda text: "[]", "not a tuning file"),
    ],
)
def test_a_damaged_file_is_refused_and_never_overwritten(tuning, damage, message):
    text = damage(tuning.read_text())
    tuning.write_text(text)
    with pytest.raises(xpu_core.FormatError, match=message):
        xpu_core.activate(tuning_file=tuning)
    with pytest.raises(xpu_core.FormatError, match=message):
        xpu_core.Report(device="cpu", target=None, kernels=()).save_tuning(tuning)
    assert tuning.read_text() == text


def test_a_missing_file_is_an_error(tmp_path):
    with pytest.raises(xpu_core.FormatError, match=r"Cannot read .*absent\.json"):
        xpu_core.activate(tuning_file=tmp_path / "absent.json")


def test_entries_of_two_compilers_stand_side_by_side_and_each_serves_its_own(decide, tuning):
    edit(tuning, compiler="IGC 0.1", num_warps=32)
    with xpu_core.activate(target="pvc", policy="fit") as runtime:
        run_norm(4096)
    runtime.report().save_tuning(tuning)
    assert {entry["compiler"] for entry in json.loads(tuning.read_text())["kernels"]} == {
        "IGC 0.1",
        runtime.target.compiler_version,
    }
    record = decide(4096, tuning_file=tuning)
    assert (record.decided_by, record.notes) == ("tuning file", ())
    assert record.num_warps == runtime.report().kernels[0].num_warps != 32


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGABRT])
def test_the_decision_after_a_trials_compiler_died_is_neither_saved_nor_cached(decide, tmp_path, monkeypatch, number):
    from xpu_core._build.workers.process import WorkerProcess

    def call(worker, function, arguments, *rest):
        if "256-GRF" in arguments.get("flags", ""):
            worker._process.send_signal(number)
        return stock(worker, function, arguments, *rest)

    stock = WorkerProcess.call
    with monkeypatch.context() as patch:
        patch.setattr(WorkerProcess, "call", call)
        poorer = decide(4096, cache_dir=tmp_path)
    xpu_core.Report(device="cpu", target="pvc", kernels=(poorer,)).save_tuning(tmp_path / "t.json")
    assert (poorer.grf, poorer.provisional) == (128, True)
    assert json.loads((tmp_path / "t.json").read_text())["kernels"] == []
    later = decide(4096, cache_dir=tmp_path)
    assert (later.grf, later.provisional) == (256, False)
