"""QLoRA in 12 GiB beside Unsloth, on an Intel or NVIDIA GPU. With `--device cpu` it only tries itself on tiny models.

It needs bitsandbytes, PEFT, TRL and Unsloth, and a GPU that holds all its jobs at once; `--only` runs fewer.
Unsloth patches Transformers when it is imported, so each contender gets a process of its own.
"""

import argparse
import contextlib
import fcntl
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "UNSLOTH_DISABLE_STATISTICS": "1"}

#: Each job's model and contenders.
JOBS = {
    "grpo": ("0.6B", ("ours", "Unsloth", "TRL")),
    "steps": ("3B", ("ours", "Unsloth")),
    "steps_bf16": ("3B-bf16", ("ours", "Unsloth")),
    "dpo": ("3B", ("ours", "Unsloth")),
    "sft": ("8B", ("ours", "Unsloth")),
    "longest": ("8B", ("ours", "Unsloth")),
    "sizes": (None, ("ours",)),
    "fits": (None, ("ours",)),
}
_COLUMNS = {"ms": ".0f", "device_ms": ".0f", "launches": ".0f", "peak_gib": ".2f", "tokens": ".0f", "loss": ".4f"}
_COLUMNS |= {"fixed_gib": ".2f", "token_gib": ".3g"}


def work(job: str, side: str, folder: Path, device: str, results: Path) -> None:
    if side == "Unsloth":
        import unsloth  # noqa: F401
    import qlora_jobs

    for title, setting, figures in getattr(qlora_jobs, job)(qlora_jobs.Contender(side, folder, device)):
        with results.open("a") as file:
            print(json.dumps({"work": title, "side": side, "setting": setting} | figures), file=file)


def run(options: argparse.Namespace, folder: Path) -> list[str]:
    """Start all jobs, save their models while they import, and return those that failed."""
    (folder / "lock").touch()
    processes, locks, names = {}, {}, dict.fromkeys(JOBS[job][0] for job in options.only if JOBS[job][0])
    wanted = [(job, side) for job in options.only for side in JOBS[job][1] if side in options.sides]
    with contextlib.ExitStack() as stack:
        for name in (*names, "others"):
            locks[name] = stack.enter_context((folder / f"{name}.lock").open("w"))
            fcntl.flock(locks[name], fcntl.LOCK_EX)
        for job, side in wanted:
            paths = [options.unsloth_path if side == "Unsloth" else None, os.environ.get("PYTHONPATH")]
            processes[f"{job}-{side}"] = subprocess.Popen(
                [
                    sys.executable,
                    __file__,
                    "--device",
                    options.device,
                    "--out",
                    options.out,
                    "--work",
                    job,
                    side,
                    folder,
                ],
                cwd=tempfile.mkdtemp(dir=folder),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
                stdout=stack.enter_context((options.out / f"{job}-{side}.log").open("w")),
                stderr=subprocess.STDOUT,
            )
        import qlora_models
        import torch

        for name in names:
            qlora_models.save(name, folder / name, options.device)
            if options.device != "cpu":
                torch.get_device_module(options.device).empty_cache()
            fcntl.flock(locks[name], fcntl.LOCK_UN)
        for name, process in processes.items():
            if not name.startswith("longest"):
                process.wait()
        fcntl.flock(locks["others"], fcntl.LOCK_UN)
        return [name for name, process in processes.items() if process.wait()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("xpu", "cuda", "cpu"), required=True)
    parser.add_argument("--out", type=lambda text: Path(text).resolve(), required=True, help="for results and logs")
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS), help="the jobs to run")
    parser.add_argument("--sides", nargs="+", default=("ours", "Unsloth", "TRL"), help="the contenders to run")
    parser.add_argument("--unsloth-path", help="a folder with Unsloth, and the release of TRL that it needs")
    parser.add_argument("--work", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    results = options.out / "results.jsonl"
    if options.work:
        work(*options.work[:2], Path(options.work[2]), options.device, results)
        return
    options.out.mkdir(parents=True, exist_ok=True)
    results.write_text("")
    with tempfile.TemporaryDirectory() as folder:
        failed = run(options, Path(folder))
    from report import table

    rows = sorted(map(json.loads, results.read_text().splitlines()), key=lambda row: (row["work"], row["side"]))
    cells = [
        [
            row["work"],
            row["side"],
            row["setting"],
            *(format(row[k], f) if k in row else "" for k, f in _COLUMNS.items()),
        ]
        for row in rows
    ]
    print(table(["work", "side", "setting", *_COLUMNS], cells))
    if failed:
        raise SystemExit(f"These failed; see their logs in {options.out}: {', '.join(failed)}")


if __name__ == "__main__":
    main()
