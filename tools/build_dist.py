"""Build an sdist of each package, and a wheel from that sdist: `python tools/build_dist.py FOLDER`.

The Level Zero driver's wheel gets its shims from the SYCL runtimes that tools/sycl_stack.py put in this environment.
"""

import os
import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    for project in sorted(Path(__file__).parents[1].glob("packages/*/pyproject.toml")):
        command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", sys.argv[1], project.parent]
        subprocess.run(command, check=True, env=os.environ | {"XPU_L0_REQUIRE_NATIVE": "1"})
