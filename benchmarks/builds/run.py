"""First calls with empty caches, each beside its peer, and then ours again in a second process.

    python benchmarks/builds/run.py [CASE ...] [--release FOLDER]

Builds run in parallel, so the times mean something only while the machine is otherwise idle.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parents[1] / "tests"))

#: Each case's peer: the installed Triton or Inductor with no xpu-core, or the release of xpu-core in `--release`.
PEERS = {
    "autotune": "stock",
    "autotune-cuda": "stock",
    "foreach": "stock",
    "llama": "release",
    "albert": "release",
    "delta-rule": "release",
}
CACHES = ("TMPDIR", "XPU_CORE_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "NEO_CACHE_DIR")


def measure(case, side, folder, release=None):
    """`cpu_seconds` is that of the whole process with its workers, imports included."""
    variables = {name: str(Path(folder, name)) for name in CACHES}
    for path in variables.values():
        os.makedirs(path, exist_ok=True)
    if release:
        sources = [*map(str, release.absolute().glob("packages/*/src")), os.environ.get("PYTHONPATH")]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, sources))
    arguments, before = (HERE / "measure.py", case, side), cpu_seconds()
    if case == "autotune":
        from l0.harness.machine import BMG

        done = BMG.run(*arguments, **variables, NEO_CACHE_PERSISTENT="1")  # the driver's cache is on, as for users
    else:
        command, environment = [sys.executable, *arguments], os.environ | variables
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1]) | {"cpu_seconds": cpu_seconds() - before}


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def show(label, result):
    cells = (f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}" for name, value in result.items())
    print(f"  {label:15}{'; '.join(cells)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "cases", nargs="*", metavar="CASE", help=f"of {', '.join(PEERS)}; default: autotune and foreach"
    )
    parser.add_argument("--release", type=Path, metavar="FOLDER", help="a checkout of an earlier release, as a peer")
    options = parser.parse_args()
    for case in options.cases or ("autotune", "foreach"):
        if case not in PEERS:
            parser.error(f"There is no case {case}")
        print(f"{case}, on {len(os.sched_getaffinity(0))} cores with a load of {os.getloadavg()[0]:.1f}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            show("xpu-core", ours := measure(case, "xpu-core", f"{folder}/ours"))
            show("second process", measure(case, "xpu-core", f"{folder}/ours"))
            if PEERS[case] == "stock":
                peer = measure(case, "stock", f"{folder}/peer")
            elif options.release:
                peer = measure(case, "xpu-core", f"{folder}/peer", options.release)
            else:
                continue
            show(PEERS[case], peer)
            show("ratio", {name: ours[name] / peer[name] for name in peer if isinstance(peer[name], float)})


if __name__ == "__main__":
    main()
