"""One measurement, in a process of its own. It prints one line of JSON for run.py."""

import json
import runpy
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import xpu_core

ALBERT = runpy.run_path(str(Path(__file__).parents[2] / "examples/albert.py"))
#: Intel rebuilds a kernel whose spill, in whole dwords for each of its 32 lanes, is over 16.
RULES: dict[str, dict[str, Any]] = {"stock": {"policy": "spill", "spill_threshold_bytes": 17 * 4 * 32 - 1}, "ours": {}}


def _seconds(function: Callable[..., object], *args: object) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def speed(task: str, backend: str, steps: str) -> dict[str, Any]:
    """The first call, then `steps` pairs of a compiled and an eager step, in turns."""
    model, inputs = ALBERT["make"](task, "base", "cpu")
    step = ALBERT["step"]
    start = time.perf_counter()
    runtime = xpu_core.activate(device="cpu", target=None) if backend == "xpu_core" else None
    compiled = torch.compile(model, backend=backend)
    got = step(model, compiled, inputs)
    result: dict[str, Any] = {"first_call_s": time.perf_counter() - start}
    if runtime:
        result["builds"] = sum(kernel.builds + kernel.device_builds for kernel in runtime.report().kernels)

    expected = step(model, model, inputs)
    result["error"] = torch.stack([(got[name] - value).abs().max() for name, value in expected.items()]).max().item()
    if not result["error"] <= ALBERT["TOLERANCE"]:
        sys.exit(f"{backend} is {result['error']} from eager on {task}")
    pairs = [[_seconds(step, model, run, inputs) for run in (compiled, model)] for _ in range(int(steps))]
    if pairs:
        result["step_s"], result["eager_step_s"] = map(statistics.median, zip(*pairs, strict=True))
        result["step_ratios"] = sorted(ours / eager for ours, eager in pairs)
    return result


def spills(task: str, rule: str, target: str) -> dict[str, Any]:
    """The kernels that would be launched on the target at hidden size 4096."""
    model, inputs = ALBERT["make"](task, "xxlarge", "cpu", weights=False)
    with xpu_core.activate(device="cpu", target=target, build_only=True, **RULES[rule]) as runtime:
        ALBERT["step"](model, torch.compile(model, backend="xpu_core"), inputs)
    kernels = runtime.report().kernels
    return {
        "kernels": len(kernels),
        "spills": [kernel.spill_bytes for kernel in kernels if kernel.spill_bytes],
        "large_grf": sum(kernel.grf != 128 for kernel in kernels),
        "compiler": kernels[0].compiler,
    }


if __name__ == "__main__":
    parts: dict[str, Callable[..., dict[str, Any]]] = {"speed": speed, "spills": spills}
    print(json.dumps(parts[sys.argv[1]](*sys.argv[2:])))
