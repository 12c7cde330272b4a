"""What was decided outlives the program, however that ends."""

import json
import os
import re
import signal
import stat
import time

import pytest

from support.processes import wait_until_gone
from support.programs import BUILDER, python, start_python, write_program
from xpu_core import Report
from xpu_core._cli.main import main

WAIT = "import os, time; print(os.getpid(), flush=True); time.sleep(600)"


@pytest.fixture
def run(tmp_path):
    def arguments(ending, *options):
        program = write_program(tmp_path / "program.py", BUILDER, "build(8192)", ending)
        files = ("--report", tmp_path / "r.json", "--save-tuning", tmp_path / "t.json")
        return ("-m", "xpu_core", "run", "--target", "pvc", *files, *options, program)

    return arguments


def kept(folder):
    """How many kernels the report and the tuning file have, and whether the report is complete."""
    report = Report.load(folder / "r.json")
    assert report.complete != any("incomplete" in note for note in report.notes)
    return len(report.kernels), len(json.loads((folder / "t.json").read_text())["kernels"]), report.complete


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_program_and_the_files_are_written(run, tmp_path, number):
    with start_python(*run("import signal; signal.signal(2, signal.default_int_handler)\n" + WAIT)) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait() == 128 + number
    assert kept(tmp_path) == (1, 1, False)


def test_a_crash(run, tmp_path):
    done = python(*run("import ctypes; ctypes.string_at(8)"), check=False)
    assert (done.returncode, "Segmentation fault" in done.stderr) == (128 + signal.SIGSEGV, True)
    assert kept(tmp_path) == (1, 1, False)


def test_after_sigkill_the_files_say_where_the_rest_is(run, tmp_path):
    with start_python(*run(WAIT), TMPDIR=tmp_path) as process:
        program, deadline = int(process.stdout.readline()), time.monotonic() + 60
        while not ((tmp_path / "r.json").exists() and kept(tmp_path)[0]) and time.monotonic() < deadline:
            time.sleep(0.05)
        process.kill()
    assert (wait_until_gone([program]), kept(tmp_path)) == ([], (1, 1, False))
    (journal,) = re.findall(r"`xpu-core report (.*)`", (tmp_path / "r.json").read_text())
    files = ["--report", str(tmp_path / "again" / "r.json"), "--save-tuning", str(tmp_path / "again" / "t.json")]
    assert main(["report", journal, *files]) == 0
    assert kept(tmp_path / "again") == (1, 1, False)


def test_a_program_that_deletes_its_folder_and_replaces_its_streams(run, tmp_path):
    (tmp_path / "gone").mkdir()
    ending = "import os; os.rmdir(os.getcwd()); sys.stdout = sys.stderr = None\nwith xpu_core.activate(): build(64)"
    assert "2 kernels" in python(*run(ending), cwd=tmp_path / "gone").stderr
    assert kept(tmp_path) == (2, 2, True)


def test_a_closed_pipe_changes_neither_the_files_nor_the_verdict(run, tmp_path):
    with start_python(*run("", "--max-spill=0")) as process:
        process.stdout.close(), process.stderr.close()
    assert (process.returncode, kept(tmp_path)) == (3, (1, 1, True))


@pytest.mark.parametrize("path", ["/proc/r.json", "program.py/r.json", "r" * 300 + ".json", "dangling.json"])
@pytest.mark.parametrize("option", ["--report", "--save-tuning"])
def test_a_path_that_cannot_be_written_is_refused_before_the_run(tmp_path, monkeypatch, capfd, option, path):
    monkeypatch.chdir(tmp_path)
    os.symlink("/proc/nowhere/r.json", "dangling.json")
    assert main(["run", option, path, str(write_program(tmp_path / "program.py", "print('ran')"))]) == 2
    output, errors = capfd.readouterr()
    assert (output, "Cannot write" in errors) == ("", True)


def test_twelve_processes_save_to_one_tuning_file_through_a_link(run, tmp_path):
    python(*run(""))
    (tmp_path / "t.json").chmod(0o640)
    (tmp_path / "link.json").symlink_to("t.json")
    saver = """
import os, sys, xpu_core
report = xpu_core.Report.load("r.json")
for child in range(12):
    if not os.fork():
        for turn in range(5):
            kernel = report.kernels[0].model_copy(update={"name": f"k{child}_{turn}"})
            report.model_copy(update={"kernels": (kernel,)}).save_tuning("link.json")
        os._exit(0)
sys.exit(any([os.wait()[1] for _ in range(12)]))
"""
    python("-c", saver, cwd=tmp_path)
    assert kept(tmp_path)[1] == 61
    assert (tmp_path / "link.json").is_symlink()
    assert stat.S_IMODE((tmp_path / "t.json").stat().st_mode) == 0o640
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(
    ("ending", "options"), [("os.kill(os.getpid(), 15)", []), ("os.abort()", []), ("os.abort()", ["-n", "1"])]
)
def test_pytest_keeps_its_report_too(tmp_path, ending, options):
    write_program(tmp_path / "test_it.py", BUILDER, f"import os\ndef test_it():\n    build(8192)\n    {ending}")
    arguments = ("-m", "pytest", "--xpu-target=pvc", "--xpu-report=r.json", *options)
    assert python(*arguments, cwd=tmp_path, check=False, TMPDIR=tmp_path).returncode
    report = Report.load(tmp_path / "r.json")
    assert (len(report.kernels), report.complete) == (1, False)


def test_a_baseline_is_not_replaced_by_a_report_that_has_failed(run, tmp_path):
    python(*run(""))
    python(*run("sys.exit(1)", "--baseline", tmp_path / "r.json"), check=False)
    assert kept(tmp_path) == (1, 1, True)
    assert python(*run("build(8192, num_warps=2)", "--baseline", tmp_path / "r.json"), check=False).returncode == 3
    assert kept(tmp_path) == (1, 2, True)
