"""Times the fused ops against eager PyTorch, torch.compile and Liger, on an Intel or NVIDIA GPU."""

import argparse
import functools
import json
from importlib.metadata import version
from pathlib import Path

import cases
import measure
import report
import sweep
import torch
import triton
import verify
from report import Results

PARTS = ("sweep", "linear", "small", "rope", "models")


def _linear(device: str) -> Results:
    results = {}
    for case in cases.LINEAR:
        contenders = case.contenders()
        errors = verify.errors(case, contenders, device)
        steps = {name: verify.step(case, op, device) for name, op in contenders.items()}
        results[case.name] = {
            "error": errors,
            "extra_gib": {name: measure.extra_gib(step, device) for name, step in steps.items()},
            "ms": measure.wall_ms(steps, device, repeats=3, rounds=3),
        }
    return results


def _small(device: str) -> Results:
    results = {}
    for case in cases.SMALL:
        contenders = case.contenders()
        steps: dict[str, measure.Step] = {
            name: functools.partial(op, *case.inputs(device)) for name, op in contenders.items()
        }
        results[case.name] = {
            "error": verify.errors(case, contenders, device),
            "ms": measure.wall_ms(steps, device, repeats=100, rounds=15),
        }
    return results


def _rope(device: str) -> Results:
    import partial_rope

    return partial_rope.run(device)


def _models(device: str) -> Results:
    import models

    return models.training_steps(device)


def _check() -> None:
    for case in cases.SMALL:
        errors = verify.errors(case, {"ours": case.formula_and_ours()[1]}, "cpu")
        print(f"{case.name}: {errors['ours']:.2f} of the allowed error")
        if wrong := verify.wrong({case.name: errors}):
            raise SystemExit(wrong[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run")
    parser.add_argument("--seed", type=int, default=1, help="of the sweep's widths")
    parser.add_argument("--widths", type=int, default=12, help="how many the sweep draws for each op")
    parser.add_argument("--ops", nargs="+", choices=cases.PASSES, help="sweep only these")
    parser.add_argument("--json", type=Path, help="write all results here")
    parser.add_argument("--plot", type=Path, help="write a plot of the sweep here (needs matplotlib)")
    parser.add_argument("--check", action="store_true", help="only verify the small cases, on the CPU device")
    args = parser.parse_args()
    if args.plot and (args.ops or "sweep" not in args.only):
        parser.error("--plot needs the whole sweep")
    if args.check:
        _check()
        return

    device = measure.find_gpu()
    setup = {"gpu": torch.get_device_module(device).get_device_name(), "triton": triton.__version__}
    results: Results = {"setup": setup | {name: version(name) for name in ("torch", "liger-kernel", "transformers")}}
    swept = functools.partial(sweep.run, seed=args.seed, drawn=args.widths, ops=args.ops)
    for part, run in zip(PARTS, (swept, _linear, _small, _rope, _models), strict=True):
        if part in args.only:
            results[part] = run(device)
            if args.json:
                args.json.write_text(json.dumps(results, indent=1) + "\n")
    print(report.tables(results))
    if args.plot:
        report.plot(results, args.plot)
    errors = {case: row["error"] for part in PARTS[:3] for case, row in results.get(part, {}).items()}
    if wrong := verify.wrong(errors):
        raise SystemExit("\n".join(wrong))


if __name__ == "__main__":
    main()
