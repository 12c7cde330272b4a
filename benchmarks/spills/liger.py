"""Spills of Liger's kernels on pvc under Intel's rule and under the `fit` policy. Results are checked under both."""

import runpy
import statistics
import sys
import tempfile
from pathlib import Path

import xpu_core

EXAMPLE = Path(__file__).parents[2] / "examples" / "liger_ops.py"
WIDTHS = ("4096", "8192", "14336")
RULES = {
    "Intel's rule": {"policy": "spill", "spill_threshold_bytes": 1000},
    "fit": {"policy": "fit"},
}


def decisions(dtype, settings, cache_dir):
    sys.argv = [str(EXAMPLE), "--dtypes", dtype, "--widths", *WIDTHS]
    with xpu_core.activate(target="pvc", cache_dir=cache_dir, **settings) as runtime:
        if runpy.run_path(str(EXAMPLE))["main"]():
            raise SystemExit("A result differs from PyTorch's")
    return runtime.report().kernels


def main():
    rows = []
    for rule, settings in RULES.items():
        for dtype in ("bfloat16", "float32"):
            with tempfile.TemporaryDirectory() as empty:
                kernels = decisions(dtype, settings, empty)
            spills = [kernel.spill_bytes for kernel in kernels if kernel.spill_bytes]
            clean = [kernel.builds for kernel in kernels if kernel.default_spill_bytes == 0]
            figures = (
                len(kernels),
                len(spills),
                sum(spills),
                f"{statistics.mean(kernel.occupancy for kernel in kernels):.0%}",
                f"{statistics.mean(kernel.builds for kernel in kernels):.2f}",
                max(clean),
            )
            rows.append(" | ".join(map(str, ("", rule, dtype, *figures, ""))).strip())
    print("\n| Rule | Type | Kernels | Spilling | Bytes | Mean occupancy | Mean builds | Most builds, if no spill |")
    print("|---" * 8 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
