"""The time and memory of 100 and of 1000 distinct kernels, built for pvc and loaded on the CPU device.

Then the time of comparing reports of 1000 and of 10000 kernels with a baseline as large.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import triton
import triton.language as tl

import xpu_core
from xpu_core._cli.main import main as command

COUNTS = (100, 1000)
BASELINE_COUNTS = (1000, 10000)
WARM_UP = 5


@triton.jit
def add_constant(x, VALUE: tl.constexpr):
    at = tl.arange(0, 128)
    tl.store(x + at, tl.load(x + at) + VALUE)


def resident_mib(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def memory():
    """Of this process, and of its workers."""
    workers = [pid for path in Path("/proc/self/task").glob("*/children") for pid in path.read_text().split()]
    return resident_mib("self"), sum(map(resident_mib, workers))


def measure(count):
    """The first few kernels start the workers and load the libraries, and are not counted."""
    import torch

    x = torch.zeros(128, dtype=torch.int32)
    with xpu_core.activate(target="pvc") as runtime:
        for value in range(-WARM_UP, count):
            if value == 0:
                began, before = time.perf_counter(), memory()
            add_constant[(1,)](x, value)
        seconds, after = time.perf_counter() - began, memory()
    assert x[0] == sum(range(-WARM_UP, count))
    builds = sum(kernel.builds for kernel in runtime.report().kernels[WARM_UP:])
    print(json.dumps([builds, seconds, after[0] - before[0], after[1] - before[1]]))


def main():
    rows = {}
    for count in COUNTS:
        with tempfile.TemporaryDirectory() as cache:
            for state in ("cold", "warm"):
                command = [sys.executable, __file__, str(count)]
                output = subprocess.check_output(command, env=os.environ | {"XPU_CORE_CACHE_DIR": cache})
                rows[state, count] = json.loads(output)
    print("| Cache | Kernels | Builds | Seconds | Growth of the process, MiB | Growth of its workers, MiB |")
    print("|---" * 6 + "|")
    for (state, count), (builds, *figures) in sorted(rows.items()):
        print(f"| {state} | {count} | {builds} | " + " | ".join(f"{figure:.1f}" for figure in figures) + " |")
    compare_with_baselines()


def compare_with_baselines():
    """The whole command, in this process. All are specialisations of one function: the worst case."""
    import torch

    with xpu_core.activate(target="pvc") as runtime:
        add_constant[(1,)](torch.zeros(128, dtype=torch.int32), 0)
    report = runtime.report()

    def seconds(count, path):
        kernels = tuple(report.kernels[0].model_copy(update={"signature": str(index)}) for index in range(count))
        report.model_copy(update={"kernels": kernels}).save(path)
        return min(timeit.repeat(lambda: command(["report", "-q", path, "--baseline", path]), number=1, repeat=5))

    print("\n| Kernels | Seconds for `report --baseline` |\n|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for count in BASELINE_COUNTS:
            print(f"| {count} | {seconds(count, f'{folder}/report.json'):.2f} |")


if __name__ == "__main__":
    measure(int(sys.argv[1])) if sys.argv[1:] else main()
