"""`xpu-core run` on programs of several processes, and gates that would prove nothing."""

import json
import os
import signal

import pytest

from support.programs import BUILDER, ROOT, python, write_program
from support.programs import xpu_core as command
from xpu_core import Report
from xpu_core._cli.main import main

GATE = ("run", "--target", "pvc", "--max-spill", "0")


def test_kernels_of_every_kind_of_child_reach_one_report_and_its_gate(tmp_path):
    write_program(tmp_path / "kernels.py", BUILDER, "def work(width): build(width)")
    program = """
        import multiprocessing, subprocess, sys

        def work(width):
            import kernels
            kernels.work(width)

        if __name__ == "__main__":
            for method, width in (("spawn", 8192), ("fork", 64), ("forkserver", 128)):
                with multiprocessing.get_context(method).Pool(2) as pool:
                    pool.map(work, [width])
            nested = "import xpu_core; xpu_core.activate(policy='fit'); import kernels; kernels.work(256)"
            plain = "import json, sys; assert not [name for name in sys.modules if name.startswith('xpu_core')]"
            for code in (nested, plain):
                subprocess.run([sys.executable, "-c", code], check=True)
    """
    write_program(tmp_path / "main.py", program)
    done = command(*GATE, "--report", "r.json", "--save-tuning", "t.json", "main.py", cwd=tmp_path, check=False)
    report = Report.load(tmp_path / "r.json")
    assert (done.returncode, report.complete, done.stderr.count("FAILED")) == (3, True, 1), done.stderr
    assert [kernel.decided_by for kernel in report.kernels] == ["spill"] * 3 + ["fit"]
    assert len(json.loads((tmp_path / "t.json").read_text())["kernels"]) == 4


def test_a_pools_worker_that_is_ended_on_its_way_out_has_not_died(tmp_path):
    program = """
        import atexit, multiprocessing, os, signal

        def work():
            import triton
            atexit.register(os.kill, os.getpid(), signal.SIGTERM)

        if __name__ == "__main__":
            pool = multiprocessing.get_context("spawn").Pool(1)
            pool.apply(work)
            pool.close()
            pool.join()
    """
    command(*GATE, "--allow-empty", "--report", "r.json", write_program(tmp_path / "main.py", program), cwd=tmp_path)
    assert Report.load(tmp_path / "r.json").complete


@pytest.mark.parametrize(
    "launcher",
    [
        ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"],
        pytest.param(
            ["accelerate.commands.launch", "--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1"],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["torchrun", "accelerate"],
)
def test_ranks_share_their_builds_and_may_each_have_a_report(tmp_path, launcher, capsys):
    program = write_program(tmp_path / "rank.py", BUILDER, "import os; build(32), build(64 << int(os.environ['RANK']))")
    reports = ("--report", "all.json", "--report", "{host}-{rank}.json")
    command(*GATE, *reports, "-m", *launcher, program, cwd=tmp_path, XPU_CORE_CACHE_DIR=tmp_path)
    whole = Report.load(tmp_path / "all.json")
    assert ([kernel.builds for kernel in whole.kernels], sorted(whole.ranks)) == ([1, 1, 1], [0, 1])
    parts = sorted(map(str, tmp_path.glob("*-?.json")))
    assert [len(Report.load(part).kernels) for part in parts] == [2, 2]
    assert main(["report", "--max-spill=0", *parts]) == 0
    assert main(["report", "--max-spill=0", parts[0]]) == 3
    assert "Of 2 ranks, no report came from 1" in capsys.readouterr().out


@pytest.mark.parametrize("end", ["os.kill(os.getpid(), 9)", "os._exit(1)"])
def test_a_child_that_dies_unnoticed_fails_a_gate_and_keeps_its_kernels(tmp_path, end):
    write_program(tmp_path / "child.py", BUILDER, f"import os; build(64); {end}")
    write_program(tmp_path / "main.py", "import subprocess, sys; subprocess.run([sys.executable, 'child.py'])")
    done = command(*GATE, "--allow-empty", "--report", "r.json", "main.py", cwd=tmp_path, check=False)
    assert (done.returncode, len(Report.load(tmp_path / "r.json").kernels)) == (3, 1)
    assert "(child.py) died" in " ".join(done.stderr.split())
    assert main(["report", "--max-spill=0", str(tmp_path / "r.json")]) == 3


def test_a_gate_under_which_no_kernel_was_built_fails_unless_that_is_allowed(tmp_path):
    write_program(tmp_path / "test_nothing.py", "def test_nothing(): pass")
    for gate in (GATE, ("run", "--check=bounds")):
        done = command(*gate, "--report", "r.json", "test_nothing.py", cwd=tmp_path, check=False)
        assert (done.returncode, "--allow-empty" in done.stderr) == (3, True)
    command(*GATE, "--allow-empty", "--report", "r.json", "test_nothing.py", cwd=tmp_path)
    stored = ["report", str(tmp_path / "r.json")]
    gates = ([], ["--max-spill=0"], ["--baseline", stored[1]], ["--max-spill=0", "--allow-empty"])
    assert [main([*stored, *gate]) for gate in gates] == [0, 3, 3, 0]
    pytest_gate = ("-m", "pytest", "--xpu-target=pvc", "--xpu-max-spill=0")
    done = python(*pytest_gate, cwd=tmp_path, check=False)
    assert (done.returncode, "--xpu-allow-empty" in done.stdout) == (1, True)
    python(*pytest_gate, "--xpu-allow-empty", cwd=tmp_path)


def test_patch_and_emulation_reach_a_child(tmp_path):
    child = """
        import torch, transformers
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
        transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, **sizes)).save_pretrained("model")
        model = transformers.AutoModelForCausalLM.from_pretrained("model").to("xpu")
        model.model.norm(torch.ones(16, device="xpu"))
    """
    write_program(tmp_path / "child.py", child)
    write_program(tmp_path / "main.py", "import os, sys; sys.exit(bool(os.system(f'{sys.executable} child.py')))")
    command(*GATE, "--patch", "--emulate-xpu", "--report", "r.json", "main.py", cwd=tmp_path)
    report = Report.load(tmp_path / "r.json")
    assert [kernel.name for kernel in report.kernels] == ["norm_forward"]
    assert any(note.startswith("Patched LlamaForCausalLM") for note in report.notes)


LATE = {
    "program": "subprocess.Popen([sys.executable, 'late.py'], **QUIET)",
    "shell": "os.system(f'(sleep 0.5; setsid {sys.executable} late.py &) >/dev/null 2>&1 &')",
    "fork": "os.fork() or (__import__('late'), os._exit(0))",
    "own variables": "subprocess.Popen([sys.executable, 'late.py'], env=OWN, **QUIET)",
}
STARTER = """
    import os, subprocess, sys
    QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    OWN = {name: os.environ[name] for name in ("PATH", "HOME", "PYTHONPATH", "XPU_CORE_CACHE_DIR")}
"""


@pytest.mark.parametrize("way", LATE)
def test_a_child_that_is_still_starting_is_waited_for(tmp_path, way):
    write_program(tmp_path / "late.py", "import time; time.sleep(0.5)", BUILDER, "build(8192)")
    write_program(tmp_path / "main.py", STARTER, LATE[way])
    done = command(*GATE, "--allow-empty", "--report", "r.json", "main.py", cwd=tmp_path, check=False)
    assert (done.returncode, Report.load(tmp_path / "r.json").complete) == (3, True), done.stderr
    assert "FAILED: norm (" in done.stderr


def test_pytest_waits_for_such_a_child_but_not_for_idle_pools(tmp_path):
    write_program(tmp_path / "late.py", "import time; time.sleep(0.5)", BUILDER, "build(8192)")
    tests = f"""
        import concurrent.futures, multiprocessing
        spawn = multiprocessing.get_context("spawn")
        POOLS = concurrent.futures.ProcessPoolExecutor(1, spawn), concurrent.futures.ThreadPoolExecutor(), spawn.Pool(1)
        def test_it():
            assert POOLS[0].submit(abs, -1).result() == POOLS[1].submit(abs, -1).result() == POOLS[2].apply(abs, [-1])
            {LATE["program"]}
    """
    write_program(tmp_path / "test_it.py", STARTER, tests)
    options = ("--xpu-target=pvc", "--xpu-max-spill=0", "--xpu-allow-empty", "--xpu-report=r.json")
    done = python("-m", "pytest", *options, cwd=tmp_path, check=False)
    assert (done.returncode, Report.load(tmp_path / "r.json").complete) == (1, True), done.stdout
    assert "FAILED outside any test: norm" in done.stdout


def test_a_python_that_idles_on_fails_the_gate_and_another_program_does_not(tmp_path):
    program = """
        for words in ([sys.executable, "-c", "import time; time.sleep(60)"], ["sleep", "60"]):
            print(subprocess.Popen(words, **QUIET).pid)
    """
    write_program(tmp_path / "main.py", STARTER, program)
    done = command(*GATE, "--allow-empty", "--report", "r.json", "main.py", cwd=tmp_path, check=False)
    for pid in (pids := done.stdout.split()):
        os.kill(int(pid), signal.SIGKILL)
    (note,) = Report.load(tmp_path / "r.json").notes
    assert (done.returncode, f"process {pids[0]} (" in note, note.endswith("had not ended.")) == (3, True, True)


def test_a_projects_settings_hold_in_any_folder_and_thread(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.xpu-core]\ntarget = "pvc"')
    child = """
        import threading
        imported, done = threading.Event(), threading.Event()
        threading.Thread(target=lambda: (__import__("triton"), imported.set(), done.wait()), daemon=True).start()
        imported.wait()
    """
    write_program(tmp_path / "child.py", child, BUILDER, "with xpu_core.activate(): build(128)")
    program = """
        import os, subprocess
        subprocess.run([sys.executable, "child.py"], check=True)
        os.chdir("/")
        with xpu_core.activate(): build(64)
    """
    command("run", "--report=r.json", write_program(tmp_path / "main.py", BUILDER, program).name, cwd=tmp_path)
    assert [kernel.target for kernel in Report.load(tmp_path / "r.json").kernels] == ["pvc", "pvc"]


def test_a_child_without_the_variable_or_the_start_up_joins_when_it_activates_unless_left_out(tmp_path):
    write_program(tmp_path / "child.py", BUILDER, "with xpu_core.activate(): build(int(sys.argv[1]))")
    program = """
        bare = ["env", "-i", *(f"{name}={text}" for name, text in OWN.items())]
        subprocess.run([*bare, sys.executable, "child.py", "64"], check=True)
        paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
        subprocess.run([sys.executable, "-S", "child.py", "128"], env=os.environ | paths, check=True)
        subprocess.run([sys.executable, "child.py", "256"], env=os.environ | {"_XPU_CORE_PARENT": ""}, check=True)
    """
    command(*GATE, "--report=r.json", write_program(tmp_path / "main.py", STARTER, program), cwd=tmp_path)
    kernels = Report.load(tmp_path / "r.json").kernels
    assert [(kernel.target, kernel.signature.split(", ")[2]) for kernel in kernels] == [
        ("pvc", "WIDTH=64"),
        ("pvc", "WIDTH=128"),
    ]


@pytest.mark.parametrize(("variable", "loaded"), [("", []), ("triton {}", ["_xpu_core_startup"])])
def test_only_a_child_of_a_run_loads_anything_as_python_starts(variable, loaded):
    core = ROOT / "packages" / "core"
    program = f"""
import site, sys
finders = sys.meta_path[:]
sys.path.append({str(core / "src")!r})
site.addsitedir({str(core)!r})
print([name for name in sys.modules if "xpu" in name], sys.meta_path == finders)
"""
    assert python("-S", "-c", program, _XPU_CORE_PARENT=variable).stdout == f"{loaded} True\n"
