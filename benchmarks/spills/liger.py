"""Spills of Liger's kernels under the `fit` policy, and under the rule of Intel's own driver.

Each variant that is chosen runs on the CPU device, and its results are checked. Name targets to take only those.
"""

import runpy
import statistics
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import xpu_core

EXAMPLE = Path(__file__).parents[2] / "examples" / "liger_ops.py"
WIDTHS, TARGETS = ("4096", "8192", "14336"), ("bmg", "pvc")


class IntelsRule:
    """As intel/intel-xpu-backend-for-triton#7959 has it: 256 registers for a spill of over 16 dwords a lane."""

    @xpu_core.hookimpl
    def xpu_select_grf(self, build):
        first = build("default")
        is_rebuilt = first.spill_bytes // (4 * first.sub_group_size) > 16 and first.num_warps <= 32
        return xpu_core.GrfChoice("256" if is_rebuilt else first.mode, "Intel's rule")


def row(target, rule, kernels):
    spills = [kernel.spill_bytes for kernel in kernels if kernel.spill_bytes]
    occupancy = statistics.mean(kernel.occupancy for kernel in kernels)
    builds = statistics.mean(len(kernel.trials) for kernel in kernels)
    return f"| {target} | {rule} | {len(kernels)} | {len(spills)} | {sum(spills)} | {occupancy:.0%} | {builds:.2f} |"


def main():
    targets, sys.argv, rows = sys.argv[1:] or TARGETS, [str(EXAMPLE), "--widths", *WIDTHS], []
    with tempfile.TemporaryDirectory() as folder:
        for target in targets:
            for rule, settings in (("Intel's", {"plugins": [IntelsRule()]}), ("fit", {"policy": "fit"})):
                with xpu_core.activate(device="cpu", target=target, cache_dir=folder, **settings) as runtime:
                    if runpy.run_path(str(EXAMPLE))["main"]():
                        raise SystemExit("A result differs from PyTorch's")
                rows.append(row(target, rule, runtime.report().kernels))
                print(rows[-1], file=sys.stderr, flush=True)
    print(f"\ntriton-xpu {version('triton-xpu')}; {runtime.target.compiler_version}\n")
    print("| Target | Rule | Kernels | Spilling | Bytes | Mean occupancy | Builds for each |")
    print("|---" * 7 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
