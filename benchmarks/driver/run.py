"""xpu-core's Level Zero driver beside Intel's own Triton driver, on the simulated Max-series GPU.

    python benchmarks/driver/run.py [--json FILE]

It needs tools/gpu_stack.py, tools/sycl_stack.py and a C++ compiler. Nothing executes on that GPU, so all times are the
host's. Each figure is a median, and the two drivers take turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parents[1] / "tests"))

from l0.harness import machine  # noqa: E402

SIDES = ("xpu-core", "stock")
COLD_ROUNDS, LOAD_ROUNDS = 2, 3
#: The label, and the largest ratio to the peer that meets the target.
ROWS = {
    "cold": ("Cold process to first launch", 1 / 5),
    "load": ("Loading a spilling kernel in a second process", 1 / 50),
    "build": ("First build of a spilling kernel, warm workers", 0.7),
    "first call": ("The same with Triton's stages", None),
    "run": ("Warm `CompiledKernel.run`, 6 arguments", 0.5),
    "submit": ("SYCL's queue.submit alone, from C, beside the same peer", None),
    "jit": ("Warm `kernel[grid](...)`, 6 arguments", 0.7),
    "run 0": ("Warm `CompiledKernel.run`, no arguments", None),
    "jit 0": ("Warm `kernel[grid](...)`, no arguments", None),
    "run 19": ("Warm `CompiledKernel.run`, 19 arguments", None),
    "jit 19": ("Warm `kernel[grid](...)`, 19 arguments", None),
}
BOUND_MARGIN_S = 2e-6


def run(script, *arguments, caches):
    environment = {**os.environ, **machine.environment(), **machine.stock_driver_environment()}
    environment.update(XPU_CORE_CACHE_DIR=f"{caches}/xpu-core", TRITON_CACHE_DIR=f"{caches}/triton")
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    began = time.monotonic()
    done = subprocess.run([sys.executable, HERE / script, *arguments], env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{script} failed:\n{done.stderr}")
    result = json.loads(done.stdout.splitlines()[-1])
    return result - began if "cold" in arguments else result


def measure(folder):
    run("start.py", "cold", "xpu-core", caches=f"{folder}/unused")  # builds the harness and reads the files once
    cold = [[run("start.py", "cold", side, caches=f"{folder}/{n}") for side in SIDES] for n in range(COLD_ROUNDS)]
    caches = f"{folder}/0"
    load = [[run("start.py", "load", side, caches=caches) for side in SIDES] for _ in range(1 + LOAD_ROUNDS)][1:]
    samples = {"cold": zip(*cold, strict=True), "load": zip(*load, strict=True), **run("warm.py", caches=caches)}
    return {row: [statistics.median(side) for side in sides] for row, sides in samples.items()}


def duration(seconds):
    unit, scale = ("s", 1) if seconds >= 0.1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def table(results):
    yield "| | xpu-core | Peer | Ratio | Target |\n|---|---|---|---|---|"
    for row, (label, limit) in ROWS.items():
        ours, peer = results[row]
        verdict = f"{limit:.2g}, {'met' if ours / peer <= limit else 'missed'}" if limit else ""
        yield f"| {label} | {duration(ours)} | {duration(peer)} | {ours / peer:.3g} | {verdict} |"
    ours, peer = results["bound"]
    verdict = f"+{duration(BOUND_MARGIN_S)}, {'met' if ours - peer <= BOUND_MARGIN_S else 'missed'}"
    label = "bind() on a command list, beside the same calls from C"
    yield f"| {label} | {duration(ours)} | {duration(peer)} | {(ours - peer) * 1e6:+.2f} us | {verdict} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the medians, in seconds")
    output = parser.parse_args().json
    with tempfile.TemporaryDirectory() as folder:
        results = measure(folder)
    print(*table(results), sep="\n")
    if output:
        output.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
