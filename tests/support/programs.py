"""Running Python programs and the `xpu-core` command in processes of their own."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]

#: Builds kernels for pvc with no PyTorch, which takes seconds to import. `build(1024)` does not spill, and 4096 does.
BUILDER = """
import sys, triton, triton.language as tl, xpu_core

@triton.jit
def norm(x, weight, WIDTH: tl.constexpr):
    at = tl.arange(0, WIDTH)
    values, scale = tl.load(x + at), tl.load(weight + at)
    tl.store(x + at, values * tl.rsqrt(tl.sum(values * values)) * scale)

def build(width, **options):
    signature = {"x": "*fp32", "weight": "*fp32", "WIDTH": "constexpr"}
    return triton.compile(triton.compiler.ASTSource(norm, signature, {"WIDTH": width}), options=options)
"""


def environment(**variables):
    paths = [str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **{k: str(v) for k, v in variables.items()}}


def write_program(path, *parts):
    path.write_text("\n".join(map(textwrap.dedent, parts)))
    return path


def python(*arguments, cwd=None, check=True, interpreter=sys.executable, **variables):
    command = [interpreter, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=environment(**variables), capture_output=True, text=True, check=False)
    assert not check or done.returncode == 0, f"exit code {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def start_python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=environment(**variables), text=True, **pipes)


def uv():
    return shutil.which("uv", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


def xpu_core(*arguments, **options):
    return python("-m", "xpu_core", *arguments, **options)
