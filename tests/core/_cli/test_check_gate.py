"""A finding of `--check` is in the report and fails the gate, whatever becomes of its error."""

import re

import pytest
import torch

import xpu_core
from support.kernels import add, run_add
from support.programs import python, write_program
from support.programs import xpu_core as command
from xpu_core._cli.main import main

KERNEL = """
    import contextlib, multiprocessing, threading, time, torch, triton, triton.language as tl

    @triton.jit(do_not_specialize=["at"])
    def fill(out, at):
        tl.store(out + at, 1.0)

    def launch(at):
        fill[(1,)](torch.zeros(16)[:4], at)

    def swallow(at):
        with contextlib.suppress(Exception):
            launch(at)

    def apart(kind, *args, work=launch):
        (worker := kind(target=work, args=args)).start()
        return worker

    def late(at):
        time.sleep(1)
        swallow(at)
"""


def offsets(path):
    return sorted(found.offset for found in xpu_core.Report.load(path).check_findings)


def test_findings_that_do_not_end_the_program(tmp_path, capsys):
    program = """
        if __name__ == "__main__":
            swallow(4), swallow(4), launch(0)
            apart(threading.Thread, 5).join()
            apart(multiprocessing.get_context("spawn").Process, 6, work=swallow).join()
            with __import__("xpu_core").activate():
                swallow(7)
            apart(threading.Thread, 8, work=late)
    """
    write_program(tmp_path / "p.py", KERNEL, program)
    done = command("run", "-q", "--check=bounds", "--report=r.json", "p.py", cwd=tmp_path, check=False)
    assert (done.returncode, offsets(tmp_path / "r.json")) == (3, [4, 5, 6, 7, 8]), done.stderr
    assert re.findall(r"FAILED: .*p\.py:6: the (\w+) check failed in kernel fill", done.stderr) == ["bounds"]
    with xpu_core.activate(check="bounds") as clean:
        run_add()
    clean.report().save(tmp_path / "clean.json")
    files = [str(tmp_path / name) for name in ("clean.json", "r.json", "r.html")]
    assert [main(["report", *files[:count], "--report", files[2]]) for count in (1, 2)] == [0, 3]
    assert "out[4]" in capsys.readouterr().out
    assert "out[4]" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize("spread", [[], ["-n", "1"]], ids=["alone", "xdist"])
def test_pytest_fails_the_test_that_has_lost_a_finding_or_else_the_run(tmp_path, spread):
    tests = """
        import pytest
        def test_swallowed(): swallow(4)
        def test_swallowed_again(): swallow(4)
        def test_thread(): apart(threading.Thread, 5).join()
        def test_clean(): launch(0)

        @pytest.mark.xfail
        def test_quiet_xfail(): launch(6)
        def test_quiet_thread(): apart(threading.Thread, 7, work=late)
    """
    write_program(tmp_path / "test_it.py", KERNEL, tests)

    def run(selection):
        options = ("-rf", "--xpu-check=bounds", "--xpu-report=r.json", "-k", selection, *spread)
        done = python("-m", "pytest", *options, cwd=tmp_path, check=False)
        return (
            done.returncode,
            re.findall(r"^FAILED test_it.py::(\w+)", done.stdout, re.M),
            offsets(tmp_path / "r.json"),
        )

    assert run("not quiet") == (1, ["test_swallowed", "test_swallowed_again", "test_thread"], [4, 5])
    assert run("quiet") == (1, [], [6, 7])


def test_a_run_in_which_no_launch_was_checked_fails(tmp_path, capsys):
    x, path = torch.ones(8), str(tmp_path / "r.json")
    with xpu_core.activate(check="bounds,races") as runtime:
        add.warmup(x, x, x, 8, 8, grid=(1,))
        runtime.report().save(path)
        assert [main(["report", path, *more]) for more in ([], ["--allow-empty"])] == [3, 0]
        assert "No launch was checked" in capsys.readouterr().out
        add[(1,)](x, x, x, 8, 8)
    assert runtime.report().checked == ("bounds", "races")


def test_a_checked_job_needs_the_report_of_every_rank(tmp_path):
    with xpu_core.activate(check="bounds") as runtime:
        run_add()
    runtime.report().model_copy(update={"ranks": (0,), "world_size": 2}).save(tmp_path / "r.json")
    assert main(["report", str(tmp_path / "r.json")]) == 3
