"""Worker processes, as a driver plugin uses them. The functions that they run are at the top of this file."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import xpu_core
from support.processes import wait_until_gone
from support.programs import BUILDER, python, write_program
from xpu_core._build.workers import process


def shout(arguments, data):
    print("from Python")
    os.write(2, b"from native code\n")
    return [os.getpid(), os.environ.get("MOOD")], data.upper()


def meet(arguments, data):
    """Return only when another worker is here too."""
    folder = Path(arguments["folder"])
    (folder / str(os.getpid())).touch()
    while len(list(folder.iterdir())) < 2:
        time.sleep(0.01)
    return os.getpid(), b""


@pytest.fixture
def run(monkeypatch, request):
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path(__file__).parent)])
    workers, env = xpu_core.Workers(2, 120), {"MOOD": request.node.name}
    return lambda name, data=b"", **arguments: workers.run(f"test_workers:{name}", arguments, data, env=env)


def test_a_worker_serves_call_after_call_and_each_gets_only_its_own_log(run, capfd, request):
    first, second = run("shout", b"a"), run("shout", b"b")
    assert first.values == second.values == [first.values[0], request.node.name]
    assert (second.data, sorted(second.log.splitlines())) == (b"B", ["from Python", "from native code"])
    assert capfd.readouterr() == ("", "")


def test_workers_run_in_parallel(run, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        assert len(set(pool.map(lambda _: run("meet", folder=str(tmp_path)).values, range(2)))) == 2


def test_an_idle_worker_ends_and_the_next_call_gets_a_new_one(run, monkeypatch):
    monkeypatch.setattr(process, "IDLE_S", 0.5)
    first = run("shout").values[0]
    assert wait_until_gone([first]) == []
    assert run("shout").values[0] != first


def test_a_python_that_was_built_for_an_old_c_library_runs_kernels(tmp_path):
    """As those of conda and uv are."""
    program = """
        import fcntl, os
        for module, name in ((os, "memfd_create"), (os, "pidfd_open"), (fcntl, "F_OFD_SETLKW")):
            vars(module).pop(name, None)
    """
    build = "xpu_core.activate(device='cpu', target='pvc', build_only=True); print(build(64).name)"
    done = python(write_program(tmp_path / "p.py", program, BUILDER, build), XPU_CORE_CACHE_DIR=tmp_path)
    assert done.stdout == "norm\n"
