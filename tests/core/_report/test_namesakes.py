"""Kernels of one name and signature are told apart: in baselines, tuning files and reports."""

import json

import pytest

import xpu_core
from support.programs import BUILDER, write_program
from support.programs import xpu_core as command
from xpu_core._report.gates import Gate
from xpu_core._report.model import merge_reports
from xpu_core._report.unbuilt import kernels_in


@pytest.fixture
def report_of(report):
    """From words `location=code=spill`. A location with no line is that of a generated kernel."""

    def kernel(word):
        location, code, spill = word.split("=")
        origin, location = ("user", location) if ":" in location else ("inductor", f"{location}:1")
        changes = {"location": location, "origin": origin, "code": code, "spill_bytes": int(spill)}
        return report.kernels[0].model_copy(update=changes)

    return lambda words: report.model_copy(update={"kernels": tuple(map(kernel, words.split()))})


@pytest.mark.parametrize(
    ("old", "new", "worse"),
    [
        ("/p/a.py:1=A=9 /p/b.py:1=B=0", "/p/a.py:1=A=9 /p/b.py:1=C=5", ["up from 0"]),
        ("/p/a.py:1=A=9 /p/b.py:1=B=0", "/q/b.py:7=A=9", ["up from 0"]),
        ("/p/a.py:1=A=9 /p/b.py:1=B=0", "/q/a.py:7=C=9 /q/b.py:7=D=0", []),
        ("/p/x/k.py:1=A=9 /p/y/k.py:1=B=0", "/q/x/k.py:1=C=9 /q/y/k.py:1=D=5", ["up from 0"]),
        ("/p/k.py:1=A=9 /p/k.py:20=B=0", "/p/k.py:3=A=9 /p/k.py:22=C=5", ["up from 0"]),
        ("/p/k.py:1=A=9 /p/k.py:1=B=0", "/p/k.py:1=A=9 /p/k.py:1=B=5", ["up from 0"]),
        ("/c/1.py=A=9 /c/2.py=B=0", "/d/3.py=A=9 /d/4.py=C=5", ["up from 0"]),
        ("/c/1.py=A=9", "/d/3.py=C=9", []),
        (f"/c/{'a' * 52}.py:9=A=9", f"/c/{'b' * 52}.py:9=C=5", []),
        ("/p/a.py:1=A=9", "/p/moved.py:5=A=9", []),
        ("a.py:1=A=9", "/p/a.py:1=B=9", []),
        ("/p/a.py:1=A=9", "/p/a.py:1=A=9 /q/a.py:1=A=9", []),
        ("/p/a.py:1=A=9", "/p/b.py:1=B=5", ["is new"]),
        ("/p/a.py:1=A=9", "/p/a.py:1=A=9 /p/copy.py:1=A=9", ["is new"]),
        ("/p/x/k.py:1=A=9", "/q/x/k.py:1=B=9 /q/y/k.py:1=C=5", ["is new"]),
    ],
)
def test_a_kernel_is_held_against_its_own_past(report_of, tmp_path, old, new, worse):
    report_of(old).save(tmp_path / "old.json")
    failures = Gate(None, tmp_path / "old.json").failures(report_of(new).kernels)
    assert [line.rpartition(", ")[2].removeprefix("and ").rstrip(".") for line in failures] == worse


def test_saving_replaces_a_kernels_own_entry_and_no_other(report_of, tmp_path):
    path = tmp_path / "t.json"

    def save(words):
        report_of(" ".join(f"{tmp_path}/{word}=0" for word in words.split())).save_tuning(path)
        return [f"{entry['file']}={entry['code']}" for entry in json.loads(path.read_text())["kernels"]]

    for name in "abc":
        (tmp_path / f"{name}.py").touch()
    (tmp_path / "twice.py").write_text("def norm(): ...\n" * 2)
    save("a.py:1=a b.py:1=b")
    path.write_text(path.read_text().replace('"file": "a.py",', "").replace('"file": "b.py",', ""))  # as in format 1
    assert save("a.py:1=a") == ["=b", "a.py=a"]
    assert save("b.py:1=b c.py:1=b") == ["a.py=a", "b.py=b", "c.py=b"]
    assert save("b.py:5=edited") == ["a.py=a", "b.py=edited", "c.py=b"]
    (tmp_path / "c.py").rename(tmp_path / "moved.py")
    assert save("moved.py:1=b") == ["a.py=a", "b.py=edited", "moved.py=b"]
    for word in ("graph1.py=g1", "graph2.py=g2", "twice.py:1=t1", "twice.py:2=t2"):
        entries = save(word)
    assert entries[:4] == ["=g1", "=g2", "=t1", "=t2"]


def test_each_file_has_its_own_record_entry_and_place_among_the_unbuilt(tmp_path):
    for name, code in {"a": BUILDER, "b": BUILDER.replace("* scale", "+ scale"), "c": BUILDER, "d": BUILDER}.items():
        (tmp_path / name / "ops").mkdir(parents=True)
        write_program(tmp_path / name / "ops" / "norm.py", code)

    def run(names, *options):
        imports = "import a.ops.norm, b.ops.norm, c.ops.norm, d.ops.norm"
        write_program(tmp_path / "main.py", imports, *(f"{name}.ops.norm.build(1024)" for name in names))
        done = command("run", "--target=pvc", "--report=r.json", *options, "main.py", cwd=tmp_path)
        return xpu_core.Report.load(tmp_path / "r.json"), done.stderr

    run("a", "--save-tuning=t.json"), run("b", "--save-tuning=t.json")
    report, shown = run("abc", "--tuning-file=t.json")
    assert [(kernel.decided_by, kernel.notes) for kernel in report.kernels] == [("tuning file", ())] * 3
    assert [kernel.location for kernel in report.unbuilt] == [f"{tmp_path}/d/ops/norm.py:5"]
    assert "b/ops/norm.py:4" in shown


def test_an_installed_copy_counts_as_built_and_a_helper_hides_no_namesake(report_of, tmp_path):
    jit = "import triton\n@triton.jit\ndef norm(): pass\n"
    (tmp_path / "lib").mkdir()
    files = [write_program(tmp_path / name, jit) for name in ("lib/k.py", "other.py")]
    files.append(write_program(tmp_path / "caller.py", jit, "@triton.jit\ndef outer(): norm()"))
    built = report_of("/env/site-packages/lib/k.py:2=A=0").model_copy(update={"unbuilt": kernels_in(files)})
    assert [kernel.location.split("/")[-1] for kernel in merge_reports([built]).unbuilt] == [
        "other.py:3",
        "caller.py:6",
    ]
