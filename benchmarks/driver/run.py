"""xpu-core's Level Zero driver beside that of the installed Triton, on Intel's current driver with a simulated GPU.

    python benchmarks/driver/run.py [--target bmg|pvc] [--warm] [--json FILE]

It needs `xpu-core compiler install`, tools/sycl_stack.py and a C++ compiler. Nothing executes on that GPU, so all times
are the host's. Each figure is a median, and the two drivers take turns.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parents[1] / "tests"))

from l0.harness import machine  # noqa: E402

SIDES = ("xpu-core", "stock")
COLD_ROUNDS, LOAD_ROUNDS = 2, 3
TARGETS = ("bmg", "pvc")
ROWS = {
    "cold": "Cold process to first launch",
    "load": "Loading a spilling kernel in a second process",
    "build": "First build of a spilling kernel, warm workers",
    "first call": "The same with Triton's stages",
    "run": "Warm `CompiledKernel.run`, 6 arguments",
    "submit": "SYCL's queue.submit alone, from C, beside the same peer",
    "jit": "Warm `kernel[grid](...)`, 6 arguments",
    "run 0": "Warm `CompiledKernel.run`, no arguments",
    "jit 0": "Warm `kernel[grid](...)`, no arguments",
    "run 19": "Warm `CompiledKernel.run`, 19 arguments",
    "jit 19": "Warm `kernel[grid](...)`, 19 arguments",
    "bound": "bind() on a command list, beside the same calls from C",
    "replay": "Replaying 100 recorded launches, half of them fused ops, beside 100 `kernel[grid](...)`",
}


def measure(target, folder, warm_only):
    def run(script, *arguments, caches):
        places = {
            name: f"{folder}/{caches}/{name}" for name in ("XPU_CORE_CACHE_DIR", "TRITON_CACHE_DIR", "NEO_CACHE_DIR")
        }
        os.makedirs(places["NEO_CACHE_DIR"], exist_ok=True)
        # The driver's own cache of builds is on, as it is for users, and an installed package has its bytecode.
        variables = {"NEO_CACHE_PERSISTENT": "1", "PYTHONDONTWRITEBYTECODE": ""}
        began = time.monotonic()
        done = machine.Machine(target, family=target).run(HERE / script, *arguments, **places, **variables)
        result = json.loads(done.stdout.splitlines()[-1])
        return result - began if "cold" in arguments else result

    if warm_only:
        return medians(run("warm.py", caches=0))
    run("start.py", "cold", "xpu-core", caches="unused")  # builds the harness and reads the files once
    cold = [[run("start.py", "cold", side, caches=n) for side in SIDES] for n in range(COLD_ROUNDS)]
    load = [[run("start.py", "load", side, caches=0) for side in SIDES] for _ in range(1 + LOAD_ROUNDS)][1:]
    samples = {"cold": zip(*cold, strict=True), "load": zip(*load, strict=True), **run("warm.py", caches=0)}
    return medians(samples)


def medians(samples):
    return {row: [statistics.median(side) for side in sides] for row, sides in samples.items()}


def duration(seconds):
    unit, scale = ("s", 1) if seconds >= 0.1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def table(results):
    yield "| |" + "".join(f" {target}: xpu-core | Peer | Ratio |" for target in results)
    yield "|---" * (1 + 3 * len(results)) + "|"
    for row, label in ROWS.items():
        if pairs := [figures[row] for figures in results.values() if row in figures]:
            yield f"| {label} |" + "".join(f" {duration(a)} | {duration(b)} | {a / b:.2g} |" for a, b in pairs)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", choices=TARGETS, action="append", help="default: both")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the medians, in seconds")
    parser.add_argument("--warm", action="store_true", help="leave out the two rows that need new processes")
    options = parser.parse_args()
    print(f"triton-xpu {version('triton-xpu')}; {machine.current_stack().version()}\n", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        results = {target: measure(target, f"{folder}/{target}", options.warm) for target in options.target or TARGETS}
    print(*table(results), sep="\n")
    if options.json:
        options.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
