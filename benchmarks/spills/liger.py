"""Spills of Liger's kernels under the `fit` policy, and under the installed Triton's driver with its own rule.

`fit`'s variants run on the CPU device, and their results are checked. The driver loads each kernel as it is written, on
a simulated GPU.
"""

import json
import pickle
import runpy
import statistics
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import xpu_core

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT / "tests"))

from l0.harness.machine import Machine  # noqa: E402

EXAMPLE = ROOT / "examples" / "liger_ops.py"
WIDTHS, TARGETS = ("4096", "8192", "14336"), ("bmg", "pvc")


class AsWritten:
    def __init__(self):
        self.programs = {target: [] for target in TARGETS}

    @xpu_core.hookimpl
    def xpu_select_grf(self, target, build):
        self.programs[target.name].append(build("default").program)


def load_with_the_peer(path):
    """In a process that has the GPU: print each program's spill and occupancy."""
    from l0.harness.standin import StandInXpu
    from xpu_core._triton import stock

    StandInXpu().install()
    with xpu_core.activate(device="gpu") as runtime:
        device = runtime.device
    figures = []
    for program in pickle.loads(Path(path).read_bytes()):
        loaded = stock.load(program, program.spirv, "default", device)
        occupancy = device.target.occupancy(loaded.registers or 128, program.num_warps, program.local_memory_bytes)
        figures.append((loaded.spill_bytes, occupancy))
    print(json.dumps(figures))


def row(target, rule, figures, builds):
    spills = [spill for spill, _ in figures if spill]
    occupancy = statistics.mean(occupancy for _, occupancy in figures)
    return f"| {target} | {rule} | {len(figures)} | {len(spills)} | {sum(spills)} | {occupancy:.0%} | {builds} |"


def main():
    sys.argv, written, rows = [str(EXAMPLE), "--widths", *WIDTHS], AsWritten(), []
    with tempfile.TemporaryDirectory() as folder:
        with xpu_core.activate(target=TARGETS, policy="fit", cache_dir=folder, plugins=[written]) as runtime:
            if runpy.run_path(str(EXAMPLE))["main"]():
                raise SystemExit("A result differs from PyTorch's")
        for target in TARGETS:
            (path := Path(folder, target)).write_bytes(pickle.dumps(written.programs[target]))
            peer = json.loads(Machine(target, family=target).run(__file__, path).stdout.splitlines()[-1])
            ours = [kernel for kernel in runtime.report().kernels if kernel.target == target]
            builds = f"{statistics.mean(len(kernel.trials) for kernel in ours):.2f}"
            rows += [
                row(target, "Intel's driver", peer, "1 or 2"),
                row(target, "fit", [(kernel.spill_bytes, kernel.occupancy) for kernel in ours], builds),
            ]
    print(f"\ntriton-xpu {version('triton-xpu')}; {runtime.target.compiler_version}\n")
    print("| Target | Rule | Kernels | Spilling | Bytes | Mean occupancy | Builds for each |")
    print("|---" * 7 + "|", *rows, sep="\n")


if __name__ == "__main__":
    load_with_the_peer(sys.argv[1]) if sys.argv[1:] else main()
