"""What `--profile` adds to a cold and a warm run, and how long the page of 1000 profiled kernels takes to open."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

import xpu_core

EXAMPLES = Path(__file__).parents[2] / "examples"
PROGRAMS = {
    "Liger's ops": [EXAMPLES / "liger_ops.py"],
    "ALBERT": [EXAMPLES / "albert.py", "--size=tiny", "--task=question-answering"],
}
ROUNDS, KERNELS = 2, 1000


def seconds(program, options, folder):
    """Of a run with empty caches, and of a second one."""
    caches = {name: f"{folder}/{name}" for name in ("XPU_CORE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "NEO_CACHE_DIR")}
    for _ in range(2):
        began = time.perf_counter()
        command = [sys.executable, "-m", "xpu_core", "run", "-q", "--target", "bmg", *options, *program]
        subprocess.check_output(command, env=os.environ | caches)
        yield time.perf_counter() - began


def open_page(kernels, folder):
    many = tuple(kernels[at % len(kernels)].model_copy(update={"name": f"kernel_{at}"}) for at in range(KERNELS))
    xpu_core.Report(device="cpu", target="bmg", kernels=many).save(path := folder / "report.html")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        began = time.perf_counter()
        page.goto(path.as_uri())
        page.locator(".code div").first.wait_for()
        took = time.perf_counter() - began
    print(f"\nThe page of {KERNELS} kernels has {path.stat().st_size / 2**20:.0f} MiB, and opens in {took:.1f} s.")


def main(folder):
    print("| Program | Kernels | Cold, s | With `--profile` | Warm, s | With `--profile` |\n" + "|---" * 6 + "|")
    kernels = []
    for name, program in PROGRAMS.items():
        runs = {(): [], ("--profile",): []}
        for options in [*runs] * ROUNDS:
            reporting = [*options, "--report", folder / "report.json"]
            runs[options].append(list(seconds(program, reporting, tempfile.mkdtemp(dir=folder))))
        plain, profiled = (map(min, zip(*each, strict=True)) for each in runs.values())
        kernels += (new := xpu_core.Report.load(folder / "report.json").kernels)
        cells = (f"{before:.1f} | {after / before:.2f}x" for before, after in zip(plain, profiled, strict=True))
        print(f"| {name} | {len(new)} | {' | '.join(cells)} |", flush=True)
    open_page(kernels, folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
