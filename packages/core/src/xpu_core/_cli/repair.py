"""`xpu-core doctor --fix`: brings or repairs Triton, with the environment's own installer."""

from __future__ import annotations

import dataclasses
import importlib.util
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence

from xpu_core._model.errors import MissingComponentError
from xpu_core._triton.installation import Problem, cuda_triton_problem, intel_triton_problem, outdated_triton
from xpu_core._triton.pairing import PYPI_BETA


def repair_triton(index_url: str | None) -> bool:
    """Whether Triton is usable afterwards. `index_url` takes the place of PyTorch's xpu index."""
    problem = intel_triton_problem()
    if problem is None:
        if (outdated := outdated_triton()) and not _repair(outdated, index_url):
            if broken := intel_triton_problem():  # the install failed after the old one had gone
                return _repair(dataclasses.replace(broken, offers=(PYPI_BETA,)), index_url)
            _say("The installed Triton stays. --index-url names another index.")
        return True
    if _uses_cuda():
        _say("CUDA works here, so its Triton stays. XPU_CORE_DEVICE=cuda checks that set-up.")
        problem = cuda_triton_problem()
    return problem is None or _repair(problem, index_url)


def _repair(problem: Problem, index_url: str | None) -> bool:
    _say(problem.text)
    for offer in problem.offers:
        if offer == PYPI_BETA:
            _say(
                "Trying PyPI instead. It has only a beta of early 2025, for Python 3.10 to 3.12, whose code differs "
                "from the current Triton's. Run `xpu-core doctor --fix` again when an xpu index can be reached."
            )
        elif offer.index_url and index_url:
            offer = offer._replace(index_url=index_url)
        if _run([_command(arguments) for arguments in problem.repair(offer)]):
            return True
    return False


def _run(commands: Sequence[Sequence[str]]) -> bool:
    _say("\n  ".join(["This will run:", *map(_shown, commands)]))
    try:
        for command in commands:
            if subprocess.run(command, stdout=sys.stderr, check=False).returncode:
                _say(f"xpu-core: this failed, and the commands after it did not run: {_shown(command)}")
                return False
        return True
    finally:
        importlib.invalidate_caches()


def _command(arguments: Sequence[str]) -> list[str]:
    """An environment that uv has made has no pip."""
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip", *arguments]
    if uv := shutil.which("uv"):
        return [uv, "pip", *(word for word in arguments if word != "--yes"), "--python", sys.executable]
    raise MissingComponentError(
        f"This environment has no pip, and uv is not on the PATH. Run: {shlex.quote(sys.executable)} -m ensurepip"
    )


def _shown(command: Sequence[str]) -> str:
    return shlex.join(re.sub(r"(?<=://)[^/]*@", "****@", word) for word in command)  # an index's password


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _uses_cuda() -> bool:
    """Asked in another process, so that this one imports nothing of the Triton that is about to be replaced."""
    probe = "import torch; raise SystemExit(42 * torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True, check=False).returncode == 42
