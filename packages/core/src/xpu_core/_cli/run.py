"""`xpu-core run`: a Python program with xpu-core active."""

from __future__ import annotations

import argparse
import importlib.util
import os
import runpy
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

from xpu_core._cli.main import FAILED, SPILLS
from xpu_core._cli.output import Output, make_console
from xpu_core._cli.progress import show_progress
from xpu_core._model.errors import ConfigError
from xpu_core._report.options import given_settings
from xpu_core._report.unbuilt import is_own, with_unbuilt
from xpu_core._runtime.activation import activate

_SETTINGS = ("device", "target", "policy", "tuning_file", "build_only", "check", "emulate_xpu", "autotune")


def main(options: argparse.Namespace) -> int:
    is_module = options.module is not None
    words = [*options.module, *options.script] if is_module else options.script
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise ConfigError("Name a script, or a module with -m")
    folder = os.getcwd() if is_module else str(Path(words[0]).resolve().parent)
    script = [] if is_module else [Path(words[0]).resolve()]
    settings = given_settings({name: getattr(options, name) for name in _SETTINGS})
    if not is_module and not Path(words[0]).exists():
        raise ConfigError(f"There is no script {words[0]}")

    runtime = activate(**settings)  # to the end of the process, as the program's threads may outlive its last line
    output = Output(options, runtime._gpu_names())
    sys.argv, sys.path[0] = words, folder
    if is_module and not importlib.util.find_spec(words[0].partition(".")[0] or " "):
        raise ConfigError(f"There is no module {words[0]}")
    show_progress(runtime)
    pid, code = os.getpid(), _run_program(words[0], is_module)
    if os.getpid() != pid:
        return code  # a child that the program forked
    sys.stdout.flush()
    report = with_unbuilt(runtime.report(), dict.fromkeys([*script, *_imported_from(Path(folder))]))
    passed = output.finish(report, make_console(stderr=True))
    return code or (0 if passed else SPILLS)


def _imported_from(root: Path) -> Iterator[Path]:
    """The files of the program's own modules."""
    for module in list(sys.modules.values()):
        path = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        if path.is_relative_to(root) and all(map(is_own, path.parents[: len(path.parts) - len(root.parts) - 1])):
            yield path


def _run_program(name: str, is_module: bool) -> int:
    """The exit code that `python` would give."""
    try:
        if is_module:
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(name, run_name="__main__")
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return FAILED
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return FAILED
    return 0
