"""Run the adapter's tests on each Triton that can be installed: `python tests/compat/run.py [NAME...]`.

Each Triton is unpacked in a folder of its own under the environment's `opt`, and put first on the path.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
ON_THE_SIMULATED_GPU = ["launches", "same_launch_as_the_cpu", "tritons_own_launcher"]
TRITONS = {
    "xpu-3.2": "triton-xpu==3.2.0b1",
    "xpu-3.3": "triton-xpu==3.3.0b1",
    "cuda-3.3": "triton==3.3.0",  # the oldest for the fused ops
    "stock-3.6": "triton==3.6.0",
    "stock-newest": "triton",
}


def install(name: str) -> Path:
    folder = Path(sys.prefix, "opt", f"triton-{name}")
    if not folder.exists():
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder, TRITONS[name]]
        subprocess.run(command, check=True)
    if name.startswith("stock"):
        shutil.copytree(HERE / "standin_backend", folder / "triton/backends/intel", dirs_exist_ok=True)
        (points,) = folder.glob("triton-*.dist-info/entry_points.txt")
        if "intel" not in (text := points.read_text()):
            points.write_text(text.replace("[triton.backends]", "[triton.backends]\nintel = triton.backends.intel"))
    return folder


def passes(name: str) -> bool:
    folder = install(name)
    print(f"== {next(folder.glob('*.dist-info')).stem}", flush=True)
    tests = [HERE / "test_ops_build_for_cuda.py" if name.startswith("cuda") else HERE]
    if name.startswith("xpu"):
        tests += [HERE.parent / "l0" / f"test_{topic}.py" for topic in ON_THE_SIMULATED_GPU]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *tests]
    return not subprocess.run(command, env={**os.environ, "PYTHONPATH": str(folder)}).returncode


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - TRITONS.keys():
        sys.exit(f"Unknown Triton {', '.join(unknown)}. Choose from {', '.join(TRITONS)}")
    failed = [name for name in sys.argv[1:] or TRITONS if not passes(name)]
    sys.exit(f"Failed on {', '.join(failed)}" if failed else 0)
