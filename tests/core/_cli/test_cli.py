"""The `xpu-core` command."""

import json
import os
import pty
import re
import subprocess
import sys

import pytest

from l0.harness.machine import current_stack
from support.programs import BUILDER, ROOT, environment, python, write_program
from support.programs import xpu_core as command
from xpu_core._cli.main import main


@pytest.fixture
def spilling(tmp_path):
    return write_program(tmp_path / "spilling.py", BUILDER, "build(1024), build(8192); print(sys.argv[1:])")


def test_help_imports_neither_torch_nor_triton():
    done = python("-X", "importtime", "-m", "xpu_core", "--help")
    assert "doctor" in done.stdout
    assert not {"torch", "triton"} & {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_the_demo_shows_a_spill_that_shrinks_one_kernel_that_stays_and_right_results():
    done = command("demo")
    rows = [line.split() for line in done.stdout.splitlines() if "whole_row_norm  pvc" in line]
    (grf, _, before, after), (larger, _, spill, less), _ = (row[3:7] for row in rows)
    assert (grf, before, after, larger) == ("128", "0", "0", "256")
    assert int(spill) > int(less)
    assert done.stdout.count("equals PyTorch") == 4
    assert done.stdout.count("whole_row_norm  bmg") == 3
    assert f"Compiler for bmg, pvc: {current_stack().version()}" in done.stdout
    assert done.stderr == ""


def test_the_demo_runs_without_the_gpu_compiler_and_says_what_a_report_needs():
    done = command("demo", XPU_CORE_DISABLE_PLUGINS="l0")
    assert "no spill report: that needs Intel's GPU compiler" in done.stdout
    assert done.stdout.count("equals PyTorch") == 3


def test_a_finding_ends_a_run_and_its_own_unbuilt_kernels_are_listed(tmp_path):
    write_program(tmp_path / "own.py", "import triton\n@triton.jit\ndef unused(): pass")
    program = """
        import own, torch
        from support.kernels import add
        x = torch.ones(100, device="xpu")
        add[(1,)](x, x, x, 101, 128)
    """
    arguments = ("--target", "pvc", "--emulate-xpu", "--check", "races", "--check", "bounds", "--autotune", "first")
    done = command("run", *arguments, write_program(tmp_path / "main.py", program), check=False)
    assert done.returncode == 1
    assert "CheckError" in done.stderr
    assert re.search(r"not built \(1\):\n  unused  .*own.py:3", done.stderr)


def test_ligers_ops_match_pytorch_and_a_second_run_builds_nothing(tmp_path):
    reports = []
    for _ in range(2):
        arguments = ("--target", "bmg", "--report", tmp_path / "r.json", ROOT / "examples" / "liger_ops.py")
        assert command("run", *arguments, XPU_CORE_CACHE_DIR=tmp_path).stdout.count("matches PyTorch") == 10
        reports.append(json.loads((tmp_path / "r.json").read_text()))
    cold, warm = (report["kernels"] for report in reports)
    assert [reports[0][key] for key in ("format", "device", "target")] == [1, "cpu", "bmg"]
    assert {kernel["builds"] for kernel in cold if kernel["default_spill_bytes"]} == {2}
    assert {kernel["builds"] for kernel in cold if not kernel["default_spill_bytes"]} == {1}
    assert warm == [kernel | {"builds": 0, "device_builds": 0} for kernel in cold]


def test_fit_leaves_no_spill_in_ligers_widest_kernels(tmp_path):
    example = (ROOT / "examples" / "liger_ops.py", "--widths", 14336, "--dtypes", "bfloat16")
    command("run", "--target=bmg", "--policy=fit", "--max-spill=0", "--report", tmp_path / "r.json", *example)
    kernels = json.loads((tmp_path / "r.json").read_text())["kernels"]
    assert sum(len(kernel["trials"]) for kernel in kernels) <= 3 * len(kernels)
    assert any(kernel["default_spill_bytes"] for kernel in kernels)


def test_the_script_gets_its_arguments_and_the_table_goes_to_standard_error(spilling):
    done = command("run", "--target", "pvc", spilling, "--target", "-m", "--", "two words")
    assert done.stdout == "['--target', '-m', '--', 'two words']\n"
    assert "2 kernels" in done.stderr
    assert "\x1b" not in done.stderr


def test_a_script_with_a_relative_path_runs_as_in_python_and_its_kernels_count_as_built(tmp_path):
    program = "import os; os.chdir('/'); build(64); print(sys.argv, __file__, sys.path[0], __spec__, __package__)"
    write_program(tmp_path / "real.py", BUILDER, "@triton.jit\ndef unused(): pass", program)
    (tmp_path / "link.py").symlink_to("real.py")
    expected = f"['link.py', 'x'] {tmp_path}/link.py {tmp_path} None None\n"
    assert command("run", "--report=r.json", "link.py", "x", cwd=tmp_path).stdout == expected
    assert [kernel["name"] for kernel in json.loads((tmp_path / "r.json").read_text())["unbuilt"]] == ["unused"]


def test_a_module_runs_too(spilling):
    assert command("run", "-q", "-m", "spilling", "-v", "x", cwd=spilling.parent).stdout == "['-v', 'x']\n"


def test_max_spill_gives_exit_code_3_and_still_writes_the_reports(spilling, tmp_path):
    reports = [tmp_path / "new" / "r.json", tmp_path / "r.html"]
    done = command("run", "--target=pvc", "--max-spill=0", *(f"--report={r}" for r in reports), spilling, check=False)
    assert done.returncode == 3
    assert "FAILED: norm (" in done.stderr
    assert all(path.exists() for path in reports)
    limit = max(kernel["spill_bytes"] for kernel in json.loads(reports[0].read_text())["kernels"])
    assert [main(["report", str(reports[0]), f"--max-spill={n}"]) for n in (limit, limit - 1)] == [0, 3]


@pytest.mark.parametrize(("ending", "code"), [("sys.exit(7)", 7), ("sys.exit('words')", 1), ("1 / 0", 1)])
def test_the_scripts_own_exit_code_wins_and_the_report_is_kept(tmp_path, ending, code):
    program = write_program(tmp_path / "p.py", BUILDER, "import os; build(8192); os.chdir('/')", ending)
    done = command("run", "--target=pvc", "--max-spill=0", "--report=r.json", program, cwd=tmp_path, check=False)
    assert done.returncode == code
    assert "runpy" not in done.stderr
    assert len(json.loads((tmp_path / "r.json").read_text())["kernels"]) == 1


def test_a_baseline_fails_on_a_regression_only(spilling, tmp_path):
    def run(policy, *arguments):
        return command("run", "--target=pvc", "--policy", policy, *arguments, spilling, check=False)

    run("fit", "--report", tmp_path / "fit.json", "--save-tuning", tmp_path / "tuning.json")
    worse = run("spill", "--baseline", tmp_path / "fit.json", "--report", tmp_path / "spill.json")
    assert worse.returncode == 3
    assert "up from 0" in worse.stderr
    assert run("spill", "--baseline", tmp_path / "fit.json", "--tuning-file", tmp_path / "tuning.json").returncode == 0
    assert main(["report", str(tmp_path / "fit.json"), "--baseline", str(tmp_path / "spill.json")]) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name a script"),
        (["absent.py"], "no script absent.py"),
        (["-m", "absent"], "no module absent"),
        (["--target=pcv", "p.py"], "Unknown target pcv"),
        (["--policy=best", "p.py"], "policy = 'best'"),
        (["--max-spill=-1", "p.py"], "not a number of bytes"),
        (["--max-spill=0", "p.py"], "need a GPU or a target"),
        (["--report=r.txt", "p.py"], "must end in .json or .html"),
        (["--report=p.py/r.json", "p.py"], "Cannot write"),
        (["--target=pvc", "--baseline=p.py", "p.py"], "not valid JSON"),
    ],
)
def test_wrong_usage_gives_exit_code_2_before_the_script_runs(tmp_path, arguments, message):
    write_program(tmp_path / "p.py", "print('ran')")
    done = command("run", *arguments, cwd=tmp_path, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_a_terminal_sees_progress(spilling, tmp_path):
    ours, theirs = pty.openpty()
    arguments = [sys.executable, "-m", "xpu_core", "run", "--target=pvc", spilling]
    variables = environment(TERM="xterm", XPU_CORE_CACHE_DIR=tmp_path)
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=theirs, env=variables) as process:
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError, match="Input/output"):  # noqa: PT012 - how a terminal says that it has closed
            while True:
                shown += os.read(ours, 4096)
    assert process.returncode == 0
    assert b"Building norm for pvc" in shown


def test_doctor_runs_a_kernel_on_each_device_and_builds_for_targets():
    found = json.loads(command("doctor", "--json").stdout)
    checks = {check["check"]: check for check in found["checks"]}
    assert found["ok"]
    assert [checks[name]["status"] for name in ("triton", "cpu:0", "target pvc", "target dg2")] == ["ok"] * 4


def test_doctor_says_what_is_missing_and_how_to_get_it():
    done = command("doctor", check=False, XPU_CORE_DISABLE_PLUGINS="cpu,l0")
    assert done.returncode == 1
    assert 'No kernel can run. To install them all: pip install "xpu-core[driver]"' in done.stdout


def test_inspect_and_cache(spilling, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XPU_CORE_CACHE_DIR", str(tmp_path))
    saving = """
        with xpu_core.activate(target="pvc") as runtime:
            built = runtime.builder(build(8192).src)("256")
        open("k.spv", "wb").write(built.program.spirv), open("k.zebin", "wb").write(built.binary)
        print(built.spill_bytes)
    """
    spill = int(python(write_program(tmp_path / "p.py", BUILDER, saving), cwd=tmp_path).stdout)
    assert main(["inspect", str(tmp_path / "k.spv"), str(spilling), str(tmp_path / "k.zebin")]) == 2
    shown = capsys.readouterr()
    assert re.search(r"kernel norm\(ptr, ptr(, ptr){0,2}(, local)?\), sub-group size 32", shown.out)  # with hidden ones
    assert f"kernel norm: 256 registers, spills {spill} bytes" in shown.out
    assert "neither SPIR-V nor a zebin" in shown.err

    assert [main(["cache", action]) for action in ("info", "clear", "info")] == [0] * 3
    before, _, after = capsys.readouterr().out.partition("Removed")
    assert " 3 native builds" in before
    assert " 0 native builds" in after
    assert spilling.exists()
