"""Run the adapter's tests on other Tritons.

    python tests/compat/run.py [NAME...]           on those that can be installed
    python tests/compat/run.py --own [ARGUMENT...] on this interpreter's; any arguments go to pytest

Each is unpacked in a folder of its own under the environment's `opt`, and put first on the path. A Triton with no Intel
backend gets a stand-in for it there.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
ON_THE_SIMULATED_GPU = ["launches", "same_launch_as_the_cpu", "tritons_own_launcher", "extending_triton"]
FOR_INTELS = [HERE, *(HERE.parent / "l0" / f"test_{topic}.py" for topic in ON_THE_SIMULATED_GPU)]
TRITONS = {
    "xpu-3.3": "triton-xpu==3.3.0b1",
    "cuda-3.3": "triton==3.3.0",  # the oldest for the fused ops
    "stock-3.6": "triton==3.6.0",
    "stock-3.8": "triton==3.8.0",
    "stock-newest": "triton",
}


def folder_for(name: str) -> Path:
    return Path(sys.prefix, "opt", f"triton-{name}")


def add_stand_in(folder: Path) -> None:
    shutil.copytree(HERE / "standin_backend", folder / "triton/backends/intel", dirs_exist_ok=True)
    (points,) = folder.glob("*triton*.dist-info/entry_points.txt")
    if "intel" not in (text := points.read_text()):
        points.write_text(text.replace("[triton.backends]", "[triton.backends]\nintel = triton.backends.intel"))


def passes(tests: list[Path] | list[str], first_on_path: Path | None) -> bool:
    paths = {"PYTHONPATH": str(first_on_path)} if first_on_path else {}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *tests]
    return not subprocess.run(command, env=os.environ | paths).returncode


def passes_on(name: str) -> bool:
    folder = folder_for(name)
    if not folder.exists():
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder, TRITONS[name]]
        subprocess.run(command, check=True)
    print(f"== {next(folder.glob('*.dist-info')).stem}", flush=True)
    if name.startswith("stock"):
        add_stand_in(folder)
    tests = {"xpu": FOR_INTELS, "cuda": [HERE / "test_ops_build_for_cuda.py"], "stock": [HERE]}
    return passes(tests[name.partition("-")[0]], folder)


def passes_on_own(arguments: list[str]) -> bool:
    found = importlib.util.find_spec("triton")
    if found is None:
        sys.exit("This interpreter has no Triton")
    own = Path(found.origin).parent
    print(f"== {own}", flush=True)
    if (own / "backends/intel").exists():
        return passes(arguments or [*FOR_INTELS, HERE.parent / "cpu"], None)
    copy = folder_for("own")
    shutil.rmtree(copy, ignore_errors=True)
    for part in (own, *own.parent.glob("*triton*.dist-info")):
        shutil.copytree(part, copy / part.name)
    add_stand_in(copy)
    return passes(arguments or [HERE], copy)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--own"]:
        sys.exit(not passes_on_own(sys.argv[2:]))
    if unknown := set(sys.argv[1:]) - TRITONS.keys():
        sys.exit(f"Unknown Triton {', '.join(unknown)}. Choose from {', '.join(TRITONS)}")
    failed = [name for name in sys.argv[1:] or TRITONS if not passes_on(name)]
    sys.exit(f"Failed on {', '.join(failed)}" if failed else 0)
