"""Times the fused ops against eager PyTorch, torch.compile and Liger, on an Intel or NVIDIA GPU."""

import argparse
import functools
import json
import sys
from importlib.metadata import version
from pathlib import Path

import cases
import measure
import report
import torch
import triton
import verify
from cases import Case, Op
from report import Results

PARTS = ("bandwidth", "linear", "small", "llama")


def _step(case: Case, op: Op, device: str) -> measure.Step:
    """Forward plus backward, on inputs of its own."""
    inputs = case.inputs(device)
    leaves = [each for each in inputs if each.requires_grad]
    grads = verify.gradients_for(verify.outputs_of(op, inputs))
    return lambda: torch.autograd.grad(verify.outputs_of(op, inputs), leaves, grads)


def _bandwidth(device: str) -> Results:
    rate = measure.copy_rate(device)
    results = {}
    for case in cases.BANDWIDTH:
        print(case.name, file=sys.stderr)
        contenders = case.contenders()
        results[case.name] = {
            "error": verify.errors(case, contenders, device),
            "floor_ms": case.floor_bytes() / rate,
            "copy_tb_per_s": rate / 1e9,
            "ms": {name: measure.device_ms(_step(case, op, device), device) for name, op in contenders.items()},
        }
    return results


def _linear(device: str) -> Results:
    contenders = cases.LINEAR.contenders()
    errors = verify.errors(cases.LINEAR, contenders, device)
    steps = {name: _step(cases.LINEAR, op, device) for name, op in contenders.items()}
    return {
        "error": errors,
        "extra_gib": {name: measure.extra_gib(step, device) for name, step in steps.items()},
        "ms": measure.wall_ms(steps, device, repeats=4, rounds=5),
    }


def _small(device: str) -> Results:
    results = {}
    for case in cases.SMALL:
        contenders = case.contenders()
        verify.errors(case, contenders, device)
        steps: dict[str, measure.Step] = {
            name: functools.partial(op, *case.inputs(device)) for name, op in contenders.items()
        }
        results[case.name] = {"training": measure.wall_ms(steps, device, repeats=100, rounds=21)}
        with torch.no_grad():
            results[case.name]["no_grad"] = measure.wall_ms(steps, device, repeats=100, rounds=21)
    return results


def _llama(device: str) -> Results:
    import llama

    return llama.training_step(device)


def _check() -> None:
    for case in cases.SMALL:
        formula, ours = case.formula_and_ours()
        errors = verify.errors(case, {"eager": formula, "ours": ours}, "cpu")
        print(f"{case.name}: {errors['ours']:.2f} of the allowed error")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run")
    parser.add_argument("--json", type=Path, help="write all results here")
    parser.add_argument("--plot", type=Path, help="write a plot of the bandwidth part here (needs matplotlib)")
    parser.add_argument("--check", action="store_true", help="only verify the small cases, on the CPU device")
    args = parser.parse_args()
    if args.plot and "bandwidth" not in args.only:
        parser.error("--plot needs the bandwidth part")
    if args.check:
        _check()
        return

    device = measure.find_gpu()
    setup = {"gpu": torch.get_device_module(device).get_device_name(), "triton": triton.__version__}
    results: Results = {"setup": setup | {name: version(name) for name in ("torch", "liger-kernel", "transformers")}}
    for part, run in zip(PARTS, (_bandwidth, _linear, _small, _llama), strict=True):
        if part in args.only:
            results[part] = run(device)
            if args.json:
                args.json.write_text(json.dumps(results, indent=1) + "\n")
    print(report.tables(results))
    if args.plot:
        report.plot(results, args.plot)


if __name__ == "__main__":
    main()
