"""The child process of `xpu-core run`: it activates xpu-core, then runs the user's program as `__main__`."""

from __future__ import annotations

import ctypes
import importlib.machinery
import importlib.util
import json
import os
import pkgutil
import runpy
import signal
import sys
import traceback
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from xpu_core._cli.main import FAILED, exit_code_of
from xpu_core._cli.progress import show_progress
from xpu_core._model.errors import ConfigError
from xpu_core._report.gates import check_targets
from xpu_core._report.unbuilt import is_own, kernels_in
from xpu_core._runtime.activation import activate
from xpu_core._runtime.children import share

_PR_SET_PDEATHSIG = 1


def main(request: dict[str, Any], words: list[str]) -> int:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # killing `xpu-core run` kills its program
    if os.getppid() != request["parent"]:  # the parent died before that took effect
        return FAILED
    is_module = request["is_module"]
    script = [] if is_module else [Path(words[0]).resolve()]
    folder = script[0].parent if script else Path.cwd()
    runtime = activate(**request["settings"])  # never closed: the program's threads may outlive its last line
    if request["gate"]:
        check_targets(request["gate"]["covered"], runtime._gpu_names())
    sys.argv, sys.path[0] = words, str(folder)
    if is_module and not importlib.util.find_spec(words[0].partition(".")[0] or " "):
        raise ConfigError(f"There is no module {words[0]}")
    show_progress(runtime)
    share(runtime, Path(request["journal"]))
    pid, code = os.getpid(), _run_program(words[0], is_module)
    if os.getpid() == pid and runtime._journal:  # not in a child that the program forked
        runtime._journal.add(unbuilt=kernels_in(dict.fromkeys(map(Path.resolve, [*script, *_imported_from(folder)]))))
    return code


def _imported_from(root: Path) -> Iterator[Path]:
    """The files of the program's own modules."""
    for module in list(sys.modules.values()):
        path = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        if path.is_relative_to(root) and all(map(is_own, path.parents[: len(path.parts) - len(root.parts) - 1])):
            yield path


def _run_script(path: str) -> None:
    """Run a script as Python does: `__file__` is absolute while `sys.argv[0]` stays as typed, unlike with `runpy`."""
    if path.endswith(".pyc") or pkgutil.get_importer(path):  # a folder or a zip archive has an importer
        runpy.run_path(path, run_name="__main__")
        return
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__, module.__loader__ = path, importlib.machinery.SourceFileLoader("__main__", path)
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(module))


def _run_program(name: str, is_module: bool) -> int:
    """Run the program, and return the exit code that `python` would give."""
    try:
        if is_module:
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        else:
            _run_script(os.path.abspath(name))
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return FAILED
    except Exception as error:
        frames = error.__traceback__
        # Hide our own frames from the traceback.
        while frames and frames.tb_frame.f_code.co_filename in (__file__, runpy.run_path.__code__.co_filename):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return FAILED
    return 0


if __name__ == "__main__":
    sys.exit(exit_code_of(lambda: main(json.loads(sys.argv[1]), sys.argv[2:])))
