"""ALBERT through torch.compile: time on the CPU device against Inductor's C++ backend and eager, and spills."""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

TASKS = ("masked-lm", "question-answering")
PARTS = ("speed", "spills")
TARGETS = ("bmg", "pvc")
STEPS = 31


def _measure(caches: Path, *arguments: object) -> dict[str, Any]:
    """Every cache lies under `caches`. Inductor keeps its precompiled C++ headers in the folder for temporary files."""
    caches.mkdir(exist_ok=True)
    names = ("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "XPU_CORE_CACHE_DIR")
    variables = {name: str(caches if name == "TMPDIR" else caches / name) for name in names}
    command = [sys.executable, str(Path(__file__).with_name("measure.py")), *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True, check=True)
    return dict(json.loads(done.stdout))


def _speed(task: str, folder: Path) -> dict[str, Any]:
    peer = _measure(folder / f"{task}-cpp", "speed", task, "inductor", 0)
    cold = _measure(folder / task, "speed", task, "xpu_core", 0)
    warm = _measure(folder / task, "speed", task, "xpu_core", STEPS)
    first, ratios = cold["first_call_s"] / peer["first_call_s"], warm["step_ratios"]
    step = statistics.median(ratios)
    print(
        f"{task}, base size, at most {cold['error']:.1e} from eager\n"
        f"  cold first call  {cold['first_call_s']:.1f} s, C++ backend {peer['first_call_s']:.1f} s: "
        f"{first:.2f}x\n"
        f"  step             {warm['step_s']:.3f} s, eager {warm['eager_step_s']:.3f} s: {step:.2f}x, "
        f"from {ratios[0]:.2f} to {ratios[-1]:.2f}\n"
        f"  second process   {warm['builds']} builds after {cold['builds']}, first call {warm['first_call_s']:.1f} s",
        flush=True,
    )
    return {"cpp": peer, "cold": cold, "warm": warm}


def _spills(task: str, folder: Path) -> dict[str, Any]:
    results = {}
    for target, rule in itertools.product(TARGETS, ("stock", "ours")):
        results[f"{target} {rule}"] = found = _measure(folder / target, "spills", task, rule, target)
        print(
            f"{task}, hidden size 4096, batch 4x512, {target}, {rule}: {len(found['spills'])} of {found['kernels']} "
            f"kernels spill, {sum(found['spills'])} bytes; {found['large_grf']} use 256 registers",
            flush=True,
        )
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=PARTS, action="append", help="default: all")
    parser.add_argument("--task", choices=TASKS, action="append", help="default: both")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write all figures there")
    arguments = parser.parse_args()
    results: dict[str, Any] = {"torch": version("torch"), "cores": len(os.sched_getaffinity(0))}
    print(f"torch {results['torch']}, {results['cores']} cores", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for part in arguments.part or PARTS:
            run = _speed if part == "speed" else _spills
            results[part] = {task: run(task, Path(folder)) for task in arguments.task or TASKS}
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
