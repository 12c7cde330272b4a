"""Run the tests and benchmarks on an Intel GPU, and keep all that they print: `hardware_report.py FILE [STEP...]`."""

import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
DESCRIBE = """
import platform, torch
print(platform.platform(), "Python", platform.python_version(), "torch", torch.__version__)
print(*map(torch.xpu.get_device_properties, range(torch.xpu.device_count())), sep="\\n")
raise SystemExit(None if torch.xpu.is_available() else "PyTorch sees no Intel GPU")
"""
GPU_TESTS = ("tests/core/_backends/test_intel_gpu.py", "tests/l0/test_on_hardware.py", "tests/inductor/test_xpu.py")
STEPS = {
    "machine": ["-c", DESCRIBE],
    "doctor": ["-m", "xpu_core", "doctor", "--ops", "--json"],
    "demo": ["-m", "xpu_core", "demo"],
    "gpu-tests": ["-m", "pytest", "-q", "-m", "gpu", *GPU_TESTS],
    "liger": ["-m", "xpu_core", "run", "--policy=measure", "--verbose", "examples/liger_ops.py"],
    "albert": ["-m", "xpu_core", "run", "examples/albert.py"],
    "kernel-tests": ["-m", "pytest", "-q", "--slow", "tests/ops"],
    "kernel-speed": ["benchmarks/kernels/run.py"],
}


def run(name: str, report) -> bool:
    def say(line: str) -> None:
        line = line.replace(str(ROOT), ".").replace(str(Path.home()), "~")
        print(line, end="", flush=True)
        print(line, end="", file=report, flush=True)

    say(f"\n===== {name}: python {shlex.join(STEPS[name])}\n")
    command = [sys.executable, "-u", *STEPS[name]]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    with subprocess.Popen(command, cwd=ROOT, **options) as process:
        for line in process.stdout:
            say(line)
    say(f"===== {name}: exit code {process.returncode}\n")
    return process.returncode == 0


def main(path: str, *names: str) -> str | None:
    if unknown := set(names) - set(STEPS):
        return f"Unknown step {', '.join(unknown)}. Choose from {', '.join(STEPS)}"
    with open(path, "w", encoding="utf-8") as report:
        has_gpu = run("machine", report)
        wanted = names or (list(STEPS)[1:] if has_gpu else ["doctor"])
        failed = ["machine"] * (not has_gpu) + [name for name in wanted if not run(name, report)]
    print(f"\nAll of this is in {path}. Please send us that file, whatever the outcome.")
    return f"Failed: {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
